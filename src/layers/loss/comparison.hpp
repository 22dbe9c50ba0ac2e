#pragma once

#include "layers/loss/classes.hpp"

namespace caffe {

// A loss that adds up a distance between the parts of two bottoms.
class ComparisonLossLayer : public Layer {
 public:
  LayerTraits traits() const override { return {.bottoms = {2, 2}, .loss = true}; }

 protected:
  // One over what loss_param divides a total of so many terms by.
  float scale(Recorder& recorder, const Ports& ports, Index terms, const char* usual) const {
    const Index items = max(ports.bottom[0].shape.size_or_one(0), 1);
    const ClassAxis axis{terms, 1, terms / items};
    return 1 / loss_divisor(recorder, params().message("loss_param"), usual, axis, {}).value();
  }
};

}  // namespace caffe
