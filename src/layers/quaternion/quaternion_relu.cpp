#include "caffe/layer.hpp"
#include "caffe/ops/rectify.hpp"

namespace caffe {

template <Rectifier::Kind Kind>
class QuaternionReLULayer : public Layer {
 public:
  TypeTraits type_traits() const override { return kElementwise; }
  LayerTraits traits() const override { return {.in_place = true}; }

  void reshape(const Blobs& bottom, const Blobs& top) override {
    bottom[0]->require_quaternions();
    top[0]->reshape(bottom[0]->shape(), {.quaternions = true});
  }

  OperatorPtr lower() const override { return std::make_shared<Rectify>(Rectifier{Kind}); }
};

// The study's equations 18 and 20.
using SQReLULayer = QuaternionReLULayer<Rectifier::kEachComponent>;
using FQReLULayer = QuaternionReLULayer<Rectifier::kWholeQuaternion>;

REGISTER_LAYER_CLASS(SQReLU);
REGISTER_LAYER_CLASS(FQReLU);

}  // namespace caffe
