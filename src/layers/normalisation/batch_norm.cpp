#include "caffe/filler.hpp"
#include "caffe/ops/normalise.hpp"

namespace caffe {

class BatchNormLayer : public Layer {
 public:
  TypeTraits type_traits() const override { return kElementwise; }
  LayerTraits traits() const override { return {.in_place = true, .learns = has_scale()}; }

  void setup(const Blobs& bottom, const Blobs&) override {
    channels_ = bottom[0]->shape().size_or_one(1);
    for (const Index size : {channels_, channels_, Index(1)}) add_blob({size});
    if (!has_scale()) return;
    *blobs()[2]->data()->write() = 1;  // unused, but the first three then mean the same to BVLC
    fill_or(add_blob({channels_}), own(), "scale_filler", 1, draw_random());
    fill_or(add_blob({channels_}), own(), "bias_filler", 0, draw_random());
  }

  void reshape(const Blobs& bottom, const Blobs& top) override {
    require_channels(*bottom[0], channels_);
    top[0]->reshape_like(*bottom[0]);
  }

  OperatorPtr lower() const override {
    constexpr float kLeastNvcaffeEps = 1e-5f;
    BatchNormSettings settings = BatchNormSettings::from(own(), phase(), channels_);
    Normalise::Places places = Normalise::kAsInCaffe;
    if (has_scale()) {
      settings.eps = max(settings.eps, kLeastNvcaffeEps);
      settings.uses_stored = phase() == Phase::kTest;
      places.weight = -1;
    }
    return std::make_shared<Normalise>(settings, places);
  }

 private:
  const Params& own() const { return params().message("batch_norm_param"); }
  // NVCaffe's form. Upgrading a net sets this for a filler too, and stops the statistics learning.
  bool has_scale() const { return own().flag("scale_bias"); }

  Index channels_ = 0;
};

REGISTER_LAYER_CLASS(BatchNorm);

}  // namespace caffe
