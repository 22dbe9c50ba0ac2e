#pragma once

#include "caffe/operator.hpp"

namespace caffe {

// A real or quaternion convolution of each bottom into its top. The parameters are the weights
// and, optionally, the bias.
class Convolve : public Operator {
 public:
  // With shape.window.transposed this is a deconvolution: the bottom is the shape's output side.
  Convolve(const Convolution& shape, bool channels_on_axis_1)
      : shape(shape), channels_on_axis_1(channels_on_axis_1) {}

  OperatorTraits operator_traits() const override;
  void forward(Recorder& recorder, const Ports& ports) const override;
  void forward(Recorder& recorder, const Ports& ports, ChannelAffine affine) const;
  void backward(Recorder& recorder, const Ports& ports) const override;

  Port::Geometry input() const {
    return {shape.groups * shape.source_channels(), shape.window.sources()};
  }
  Port::Geometry output() const {
    return {shape.groups * shape.target_channels(), shape.window.targets()};
  }

  Convolution shape;
  bool channels_on_axis_1;

  // Graph passes set these where nothing runs backward.
  bool only_infers = false;
  bool has_slopes = false;  // of a PReLU after it, as its last parameter
};

// A real matrix of weights, shaped (outputs, inputs), applied to each of some rows.
Convolve dense(Index rows, Index inputs, Index outputs);

}  // namespace caffe
