#include "caffe/layer.hpp"

namespace caffe {

// Shows a learned blob as its top.
class ParameterLayer : public Layer {
 public:
  LayerTraits traits() const override { return {.bottoms = {0, 0}}; }

  void setup(const Blobs&, const Blobs&) override {
    add_blob(params().message("parameter_param").message("shape").integers("dim"));
  }

  void reshape(const Blobs&, const Blobs& top) override { top[0]->reshape(blobs()[0]->shape()); }

  void forward(Recorder& recorder, const Ports& ports) const override {
    recorder.copy(ports.top[0].count(), ports.param[0].data, ports.top[0].data);
  }

  void backward(Recorder& recorder, const Ports& ports) const override {
    const Port& own = ports.param[0];
    recorder.add(own.count(), recorder.started(own.diff, own.count()), ports.top[0].diff, own.diff);
  }
};

REGISTER_LAYER_CLASS(Parameter);

}  // namespace caffe
