#pragma once

#include "caffe/layer.hpp"

namespace caffe {

// A blob with quaternions along one axis, as items x channels x pixels.
struct QuaternionAxis {
  int axis = 1;
  Index items = 0;
  Port::Geometry geometry = {};

  static QuaternionAxis of(const Blob& blob, Index index) {
    const Shape& shape = blob.shape();
    const int axis = shape.axis(index);
    axis == 1 ? blob.require_quaternions() : require_quaternion_channels(shape, axis);
    return {axis, shape.count(0, axis), {shape[axis], shape.count(axis + 1)}};
  }

  // The plan's other layout moves axis 1.
  bool suits_any_layout() const { return axis == 1; }
};

}  // namespace caffe
