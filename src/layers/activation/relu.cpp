#include "caffe/layer.hpp"
#include "caffe/ops/rectify.hpp"

namespace caffe {

class ReLULayer : public Layer {
 public:
  TypeTraits type_traits() const override { return kElementwise; }
  LayerTraits traits() const override { return {.in_place = true}; }

  void reshape(const Blobs& bottom, const Blobs& top) override { top[0]->reshape_like(*bottom[0]); }

  OperatorPtr lower() const override {
    const float slope = params().message("relu_param").real("negative_slope");
    return std::make_shared<Rectify>(Rectifier{Rectifier::kEachComponent, slope});
  }
};

REGISTER_LAYER_CLASS(ReLU);

}  // namespace caffe
