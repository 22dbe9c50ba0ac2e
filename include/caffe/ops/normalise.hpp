#pragma once

#include "caffe/batch_statistics.hpp"

namespace caffe {

// Which parameter holds what, if any does. Stored statistics that are absent are 0 and 1.
struct BatchNormPlaces {
  int mean = -1, variance = -1, weight = -1, scale = -1, shift = -1;
};

// Batch normalisation. A second and a third top, if any, get the batch's mean and variance.
class Normalise : public Operator {
 public:
  using Places = BatchNormPlaces;
  // The three running sums, and then the parameters of a Scale layer if the plan has fused one in.
  static constexpr Places kAsInCaffe{0, 1, 2, 3, 4};

  Normalise(BatchNormSettings settings, Places places) : settings(settings), places(places) {}

  // Whether it has no scale of its own.
  bool can_take_scale() const { return places.weight >= 0; }

  OperatorTraits operator_traits() const override;
  void forward(Recorder& recorder, const Ports& ports) const override;
  void backward(Recorder& recorder, const Ports& ports) const override;

  // A convolution followed by this, as one convolution that scales its sums. It takes the
  // parameters of both, needs stored statistics and has no backward pass.
  OperatorPtr after(const class Convolve& convolution, int convolution_params) const;

  BatchNormSettings settings;
  Places places;
};

}  // namespace caffe
