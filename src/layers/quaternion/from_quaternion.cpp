#include "caffe/layer.hpp"
#include "caffe/ops/embed_channels.hpp"

namespace caffe {

// (r, R, G, B) becomes colour, or (grey, i, j, k) grey. Each pass is ToQuaternion's other one.
class FromQuaternionLayer : public Layer {
 public:
  TypeTraits type_traits() const override { return {.keeps_positions = true}; }
  OperatorTraits operator_traits() const override { return {.any_layout = true}; }

  void reshape(const Blobs& bottom, const Blobs& top) override {
    Shape shape = bottom[0]->shape();
    require(shape.axes() >= 2 && shape[1] == 4,
            "the bottom must have one quaternion channel, which is 4 channels, but its shape is ",
            shape);
    bottom[0]->require_quaternions();
    shape[1] = own().flag("grey") ? 1 : 3;
    top[0]->reshape(shape, {.colour = is_rgb() ? ColourOrder::kRgb : ColourOrder::kBgr});
  }

  void forward(Recorder& recorder, const Ports& ports) const override {
    Ports mirror = mirrored(ports);
    mirror.bottom[0].wants_gradient = true;
    embedding().backward(recorder, mirror);
  }

  void backward(Recorder& recorder, const Ports& ports) const override {
    if (ports.bottom[0].wants_gradient) embedding().forward(recorder, mirrored(ports));
  }

 private:
  const Params& own() const { return params().message("from_quaternion_param"); }
  bool is_rgb() const { return own().string("channel_order") == "RGB"; }
  EmbedChannels embedding() const {
    return own().flag("grey") ? EmbedChannels(0, 1)
           : is_rgb()         ? EmbedChannels(1, 1)
                              : EmbedChannels(3, -1);
  }

  static Ports mirrored(const Ports& ports) {
    const auto swapped = [](const Port& port) {
      return Port{port.shape,
                  port.diff,
                  port.data,
                  false,
                  port.diff_channels_last,
                  port.data_channels_last};
    };
    return {{swapped(ports.top[0])}, {swapped(ports.bottom[0])}, {}, nullptr};
  }
};

REGISTER_LAYER_CLASS(FromQuaternion);

}  // namespace caffe
