#pragma once

#include "caffe/operator.hpp"

namespace caffe {

// Multiplies one of the first two bottoms by the other, which has a value for each item and
// channel, and adds the third if there is one.
class ScaleItems : public Operator {
 public:
  explicit ScaleItems(int factors) : factors_(factors) {}

  OperatorTraits operator_traits() const override {
    return {.any_layout = true, .absorbs_rectifiers = true, .by_item = true};
  }
  void forward(Recorder& recorder, const Ports& ports) const override;
  void backward(Recorder& recorder, const Ports& ports) const override;

 private:
  int factors_;  // which bottom
};

}  // namespace caffe
