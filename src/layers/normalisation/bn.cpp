#include <algorithm>

#include "caffe/filler.hpp"
#include "caffe/ops/normalise.hpp"

namespace caffe {

// Two forks' batch norms with a scale and a shift. PSPNet's also stores its mean and variance.
class BNLayer : public Layer {
 public:
  TypeTraits type_traits() const override { return kElementwise; }
  LayerTraits traits() const override {
    return {.tops = {1, is_pspnet() || is_affine() ? 1 : 3},
            .in_place = true,
            .learns = !is_frozen(),
            .statistics = is_pspnet() ? 2 : 0};
  }

  void setup(const Blobs& bottom, const Blobs&) override {
    require(!has_segnet_field() || !has_pspnet_field(),
            "bn_param mixes SegNet's fields (scale_filler, shift_filler, bn_mode) with PSPNet's");
    shape_ = {1, bottom[0]->shape().size_or_one(1), 1, 1};
    fill_or(add_blob(shape_), own(), is_pspnet() ? "slope_filler" : "scale_filler", 1,
            draw_random());
    fill_or(add_blob(shape_), own(), is_pspnet() ? "bias_filler" : "shift_filler", 0,
            draw_random());
    if (!is_pspnet()) return;
    add_blob(shape_);
    std::fill_n(add_blob(shape_).data()->write(), shape_[1], is_frozen());
  }

  void reshape(const Blobs& bottom, const Blobs& top) override {
    require_channels(*bottom[0], shape_[1]);
    top[0]->reshape_like(*bottom[0]);
    for (size_t i = 1; i < top.size(); ++i) top[i]->reshape(shape_);
  }

  OperatorPtr lower() const override {
    constexpr float kSegNetEps = 1e-9f;
    if (!is_pspnet()) {
      return std::make_shared<Normalise>(
          BatchNormSettings{shape_[1], is_affine() ? 0 : kSegNetEps, 0, is_affine()},
          Normalise::Places{.scale = 0, .shift = 1});
    }
    return std::make_shared<Normalise>(
        BatchNormSettings{shape_[1], own().real("eps"), own().real("momentum"),
                          is_frozen() || phase() == Phase::kTest},
        Normalise::Places{.mean = 2, .variance = 3, .scale = 0, .shift = 1});
  }

 private:
  const Params& own() const { return params().message("bn_param"); }
  bool has_any(std::initializer_list<const char*> fields) const {
    return std::ranges::any_of(fields, [&](const char* field) { return own().has(field); });
  }
  bool has_segnet_field() const { return has_any({"scale_filler", "shift_filler", "bn_mode"}); }
  bool has_pspnet_field() const {
    return has_any({"slope_filler", "bias_filler", "momentum", "eps", "frozen", "engine"});
  }
  bool is_pspnet() const {
    return has_pspnet_field() || (!has_segnet_field() && params().size("param") > 2);
  }
  bool is_frozen() const { return own().flag("frozen"); }
  bool is_affine() const { return own().string("bn_mode") == "INFERENCE"; }

  Shape shape_;
};

REGISTER_LAYER_CLASS(BN);

}  // namespace caffe
