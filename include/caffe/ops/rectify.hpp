#pragma once

#include "caffe/operator.hpp"

namespace caffe {

class Rectify : public Operator {
 public:
  explicit Rectify(Rectifier rectifier) : rectifier(rectifier) {}

  OperatorTraits operator_traits() const override { return {.any_layout = true, .by_item = true}; }
  void forward(Recorder& recorder, const Ports& ports) const override;
  void backward(Recorder& recorder, const Ports& ports) const override;

  Rectifier rectifier;
};

}  // namespace caffe
