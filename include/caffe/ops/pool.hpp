#pragma once

#include "caffe/kernel/window.hpp"
#include "caffe/operator.hpp"

namespace caffe {

// Pooling over height and width, or over rows alone. A second top, if any, gets the pixel index of
// each maximum.
class Pool : public Operator {
 public:
  // A draw picks an element with a chance in proportion to its value.
  enum class Method { kAverage, kMax, kLargestQuaternion, kRandomDraw, kExpectedDraw };

  Pool(Method method, Axis rows, Axis columns, Index planes)
      : method(method), rows(rows), columns(columns), planes(planes) {}
  Pool(Method method, const Shape& input, const Shape& kernel, const Shape& stride,
       const Shape& pad, bool round_up);

  OperatorTraits operator_traits() const override;
  void forward(Recorder& recorder, const Ports& ports) const override;
  void backward(Recorder& recorder, const Ports& ports) const override;

  Method method;
  Axis rows, columns;
  Index planes;           // items x channels
  BufferPtr cursor = {};  // for kRandomDraw
};

// The same over depth, height and width.
class VolumePool : public Operator {
 public:
  VolumePool(Pool::Method method, Array<Axis, kSpatialAxes> axes, Index volumes, BufferPtr cursor)
      : method_(method), axes_(axes), volumes_(volumes), cursor_(std::move(cursor)) {}

  OperatorTraits operator_traits() const override;
  void forward(Recorder& recorder, const Ports& ports) const override;
  void backward(Recorder& recorder, const Ports& ports) const override;

 private:
  Pool::Method method_;
  Array<Axis, kSpatialAxes> axes_;
  Index volumes_;
  BufferPtr cursor_;
};

// Fits windows to an input by Caffe's rules. The axes that it lacks come last, and have size 1.
Array<Axis, kSpatialAxes> fit_pooling(Pool::Method method, const Shape& input, const Shape& kernel,
                                      const Shape& stride, const Shape& pad, bool round_up);

}  // namespace caffe
