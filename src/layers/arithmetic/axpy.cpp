#include "caffe/layer.hpp"
#include "ops/scale_items.hpp"

namespace caffe {

// SENet's a x + y, where a has one value for each channel of each item.
class AxpyLayer : public Layer {
 public:
  TypeTraits type_traits() const override { return {.keeps_channel_order = true}; }
  LayerTraits traits() const override { return {.bottoms = {3, 3}}; }

  void reshape(const Blobs& bottom, const Blobs& top) override {
    const Shape &a = bottom[0]->shape(), &x = bottom[1]->shape(), &y = bottom[2]->shape();
    require(x == y, "the second and third bottom have different shapes: ", x, " and ", y);
    require(x.axes() >= 2 && a.slice(0, 2) == x.slice(0, 2) && a.count(2) == 1,
            "the first bottom, of shape ", a, ", must have one value for each item and channel of ",
            x);
    top[0]->reshape_like(*bottom[1]);
  }

  OperatorPtr lower() const override { return std::make_shared<ScaleItems>(0); }
};

REGISTER_LAYER_CLASS(Axpy);

}  // namespace caffe
