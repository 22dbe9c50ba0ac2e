#pragma once

#include "caffe/operator.hpp"

namespace caffe {

// A real or quaternion convolution of each bottom into its top. The parameters are the weights
// and, optionally, the bias.
class Convolve : public Operator {
 public:
  Convolve(const Convolution& shape, bool channels_on_axis_1)
      : shape(shape), channels_on_axis_1(channels_on_axis_1) {}

  OperatorTraits operator_traits() const override;
  void forward(Recorder& recorder, const Ports& ports) const override;
  void backward(Recorder& recorder, const Ports& ports) const override;

  Port::Geometry input() const { return {shape.groups * shape.inputs, shape.window.sources()}; }
  Port::Geometry output() const { return {shape.groups * shape.outputs, shape.window.targets()}; }

  Convolution shape;
  bool channels_on_axis_1;
};

}  // namespace caffe
