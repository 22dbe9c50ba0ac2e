#pragma once

#include "caffe/filler.hpp"

namespace caffe {

// What LayerNorm and GroupNorm share: an eps, and perhaps a scale and a shift.
class AffineNormLayer : public Layer {
 public:
  LayerTraits traits() const override { return {.in_place = true}; }

 protected:
  void create_parameters(const Params& own, const Shape& shape) {
    eps_ = own.real("eps");
    require(eps_ > 0, "eps must be positive, not ", eps_);
    if (!own.flag("affine")) return;
    std::fill_n(add_blob(shape).data()->write(), shape.count(), 1.f);
    add_blob(shape);
  }

  static const float* parameter(const Ports& ports, int i) {
    return ports.param.empty() ? nullptr : ports.param[i].data;
  }
  static Accumulator gradient(Recorder& recorder, const Ports& ports, int i) {
    return ports.param.empty() ? Accumulator{} : ports.param[i].accumulator(recorder);
  }

  float eps_ = 0;
};

}  // namespace caffe
