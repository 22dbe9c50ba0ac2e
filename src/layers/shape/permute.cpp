#include "layers/shape/transposition.hpp"

namespace caffe {

// A detector's order 0, 2, 3, 1 is a plain copy of a bottom that is stored channels-last.
class PermuteLayer : public Layer {
 public:
  OperatorTraits operator_traits() const override { return {.any_layout = true}; }

  void reshape(const Blobs& bottom, const Blobs& top) override {
    const Shape& shape = bottom[0]->shape();
    Shape order = params().message("permute_param").integers("order");
    for (const Index axis : order) {
      require(axis < shape.axes(), "order ", axis, " is no axis of the bottom, of shape ", shape);
      require(std::ranges::count(order, axis) == 1, "order has axis ", axis, " more than once");
    }
    for (int axis = 0; axis < shape.axes(); ++axis) {
      if (!std::ranges::count(order, axis)) order.push_back(axis);
    }
    transposition_ = {shape, order};
    top[0]->reshape(transposition_.result());
  }

  void forward(Recorder& recorder, const Ports& ports) const override {
    const Port &bottom = ports.bottom[0], &top = ports.top[0];
    transposition_.between(bottom.data_channels_last, top.data_channels_last)
        .record(recorder, bottom.data, top.data);
  }

  void backward(Recorder& recorder, const Ports& ports) const override {
    const Port &bottom = ports.bottom[0], &top = ports.top[0];
    if (!bottom.wants_gradient) return;
    transposition_.inverse()
        .between(top.diff_channels_last, bottom.diff_channels_last)
        .record(recorder, top.diff, bottom.diff);
  }

 private:
  Transposition transposition_;
};

REGISTER_LAYER_CLASS(Permute);

}  // namespace caffe
