#include "caffe/ops/normalise.hpp"

namespace caffe {

class BatchNormLayer : public Layer {
 public:
  TypeTraits type_traits() const override { return kElementwise; }
  LayerTraits traits() const override { return {.in_place = true, .learns = false}; }

  void setup(const Blobs& bottom, const Blobs&) override {
    channels_ = bottom[0]->shape().size_or_one(1);
    for (const Index size : {channels_, channels_, Index(1)}) add_blob({size});
  }

  void reshape(const Blobs& bottom, const Blobs& top) override {
    require_channels(*bottom[0], channels_);
    top[0]->reshape_like(*bottom[0]);
  }

  OperatorPtr lower() const override {
    return std::make_shared<Normalise>(
        BatchNormSettings::from(params().message("batch_norm_param"), phase(), channels_));
  }

 private:
  Index channels_ = 0;
};

REGISTER_LAYER_CLASS(BatchNorm);

}  // namespace caffe
