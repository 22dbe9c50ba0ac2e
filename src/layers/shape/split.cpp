#include "caffe/layer.hpp"

namespace caffe {

class SplitLayer : public Layer {
 public:
  TypeTraits type_traits() const override {
    return {.keeps_positions = true, .keeps_channel_order = true, .shares_data = true};
  }
  LayerTraits traits() const override { return {.tops = {1, Arity::kAny}}; }
  OperatorTraits operator_traits() const override {
    return {.same_layout = true, .copies_data = true, .by_item = true};
  }

  void reshape(const Blobs& bottom, const Blobs& top) override {
    for (const BlobPtr& blob : top) blob->reshape_like(*bottom[0]);
  }

  void forward(Recorder& recorder, const Ports& ports) const override {
    for (const Port& top : ports.top) recorder.copy(top.count(), ports.bottom[0].data, top.data);
  }

  void backward(Recorder& recorder, const Ports& ports) const override {
    const Port& bottom = ports.bottom[0];
    if (!bottom.wants_gradient) return;
    const float* total = ports.top[0].diff;
    for (size_t i = 1; i < ports.top.size(); ++i, total = bottom.diff) {
      recorder.add(bottom.count(), total, ports.top[i].diff, bottom.diff);
    }
    recorder.copy(bottom.count(), total, bottom.diff);
  }
};

REGISTER_LAYER_CLASS(Split);

}  // namespace caffe
