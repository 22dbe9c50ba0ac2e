// Convolutions with one channel in each group, which have no matrix product in them.
#pragma once

#include "caffe/recorder.hpp"

namespace caffe {

inline bool is_depthwise(const Convolution& shape) {
  return shape.groups > 1 && shape.inputs == 1 && shape.outputs == 1;
}

void correlate_depthwise(Recorder& recorder, Correlation product);
void depthwise_weight_gradient(Recorder& recorder, const WeightGradient& product, float* gradient);

}  // namespace caffe
