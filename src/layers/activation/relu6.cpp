#include "caffe/layer.hpp"
#include "caffe/ops/rectify.hpp"

namespace caffe {

class ReLU6Layer : public Layer {
 public:
  TypeTraits type_traits() const override { return kElementwise; }
  LayerTraits traits() const override { return {.in_place = true}; }

  void setup(const Blobs&, const Blobs&) override {
    require(slope() >= 0, "negative_slope must be at least 0, not ", slope());
  }

  void reshape(const Blobs& bottom, const Blobs& top) override { top[0]->reshape_like(*bottom[0]); }

  OperatorPtr lower() const override {
    return std::make_shared<Rectify>(Rectifier{Rectifier::kEachComponent, slope(), 6});
  }

 private:
  float slope() const { return params().message("relu6_param").real("negative_slope"); }
};

REGISTER_LAYER_CLASS(ReLU6);

}  // namespace caffe
