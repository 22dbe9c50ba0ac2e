#pragma once

#include "caffe/operator.hpp"

namespace caffe {

// A fully connected quaternion product of plain rows, in groups, with nothing fused into it. Sizes
// count one group's reals. The parameters are the weights and, optionally, the bias.
class QuaternionDense final : public Operator {
 public:
  QuaternionDense(Index rows, Index groups, Index inputs, Index outputs)
      : rows_(rows), groups_(groups), inputs_(inputs), outputs_(outputs) {}

  void forward(Recorder& recorder, const Ports& ports) const override;
  void backward(Recorder& recorder, const Ports& ports) const override;

 private:
  Index rows_, groups_, inputs_, outputs_;
};

}  // namespace caffe
