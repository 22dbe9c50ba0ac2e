#include "ops/quaternion_dense.hpp"

#include "backend/cpu/quaternion_matrices.hpp"
#include "caffe/ops/convolve.hpp"

namespace caffe {
namespace {

Convolve as_convolution(const cpu::QuaternionRows& shape) {
  Convolve result = dense(shape.rows, 4 * shape.inputs, 4 * shape.outputs);
  result.shape.groups = shape.groups, result.shape.filter.quaternion = true;
  return result;
}

}  // namespace

void QuaternionDense::forward(Recorder& recorder, const Ports& ports) const {
  const cpu::QuaternionRows shape{rows_, groups_, inputs_ / 4, outputs_ / 4};
  if (!suits_planes(*recorder.backend(), shape))
    return as_convolution(shape).forward(recorder, ports);
  record_plane_product(recorder, shape, false, ports.bottom[0].data, ports.param[0].data,
                       ports.param.size() > 1 ? ports.param[1].data : nullptr, ports.top[0].data);
}

void QuaternionDense::backward(Recorder& recorder, const Ports& ports) const {
  const cpu::QuaternionRows shape{rows_, groups_, inputs_ / 4, outputs_ / 4};
  Ports rest = ports;
  if (suits_planes(*recorder.backend(), shape)) {
    const float* const gradient = ports.top[0].diff;
    Port &bottom = rest.bottom[0], &weights = rest.param[0];
    if (bottom.wants_gradient)
      record_plane_product(recorder, shape, true, gradient, weights.data, nullptr, bottom.diff);
    if (weights.wants_gradient)
      record_plane_weight_gradient(recorder, shape, bottom.data, gradient,
                                   weights.accumulator(recorder));
    bottom.wants_gradient = weights.wants_gradient = false;
  }
  as_convolution(shape).backward(recorder, rest);
}

}  // namespace caffe
