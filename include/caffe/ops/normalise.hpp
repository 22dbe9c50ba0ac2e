#pragma once

#include "caffe/batch_statistics.hpp"

namespace caffe {

// Batch normalisation. The parameters are the three running sums, and then the scale and the shift
// of a Scale layer if the plan has fused one in.
class Normalise : public Operator {
 public:
  explicit Normalise(BatchNormSettings settings) : settings(settings) {}

  OperatorTraits operator_traits() const override;
  void forward(Recorder& recorder, const Ports& ports) const override;
  void backward(Recorder& recorder, const Ports& ports) const override;

  // A convolution followed by this, as one convolution that scales its sums. It takes the
  // parameters of both, needs stored statistics and has no backward pass.
  OperatorPtr after(const class Convolve& convolution, int convolution_params) const;

  BatchNormSettings settings;
};

}  // namespace caffe
