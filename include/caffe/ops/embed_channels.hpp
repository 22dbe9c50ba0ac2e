#pragma once

#include "caffe/operator.hpp"

namespace caffe {

// Puts bottom channel c in component first + c * step of one quaternion, and zero in the others.
class EmbedChannels : public Operator {
 public:
  EmbedChannels(int first, int step, bool luminance = false)
      : first(first), step(step), luminance(luminance) {}

  OperatorTraits operator_traits() const override { return {.any_layout = true, .by_item = true}; }
  void forward(Recorder& recorder, const Ports& ports) const override;
  void backward(Recorder& recorder, const Ports& ports) const override;

  int first, step;
  bool luminance;  // in the real part, in place of its zero
};

}  // namespace caffe
