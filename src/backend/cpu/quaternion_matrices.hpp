#pragma once

#include "caffe/recorder.hpp"

namespace caffe::cpu {

// Rows of quaternions that fall into groups, each with a matrix of (outputs, inputs) weights.
// Sizes count quaternions.
struct QuaternionRows {
  Index rows, groups, inputs, outputs;
};

// Whether these kernels serve the backend and beat its convolution.
bool suits_planes(const Backend& backend, const QuaternionRows& shape);

// to = weights from + bias. With `transposed` it gives the input's gradient from the output's.
void record_plane_product(Recorder& recorder, QuaternionRows shape, bool transposed,
                          const float* from, const float* weights, const float* bias, float* to);

void record_plane_weight_gradient(Recorder& recorder, const QuaternionRows& shape,
                                  const float* input, const float* output_gradient,
                                  Accumulator gradient);

}  // namespace caffe::cpu
