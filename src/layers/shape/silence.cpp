#include "caffe/layer.hpp"

namespace caffe {

// Consumes blobs so that they are not outputs of the net.
class SilenceLayer : public Layer {
 public:
  LayerTraits traits() const override { return {{1, Arity::kAny}, {0, 0}}; }

  OperatorTraits operator_traits() const override { return {.any_layout = true}; }

  void reshape(const Blobs&, const Blobs&) override {}

  void backward(Recorder& recorder, const Ports& ports) const override {
    for (const Port& bottom : ports.bottom) {
      if (bottom.wants_gradient) recorder.fill(bottom.count(), bottom.diff, 0);
    }
  }
};

REGISTER_LAYER_CLASS(Silence);

}  // namespace caffe
