#include "layers/channel_parameter.hpp"

namespace caffe {

// Multiplies `from` by its channel's slope where `gating` is not positive.
struct Leak {
  CAFFE_KERNEL;
  Input from, gating, slopes;
  Tensor<float> to;

  template <int L>
  CAFFE_INLINE void at(Index item, Index pixel, Index c) const {
    const Pack<L> value = from.load<L>(item, pixel, c);
    to.store(item, pixel, c,
             where_negative(Pack<L>{} - gating.load<L>(item, pixel, c), value,
                            value * slopes.load<L>(0, 0, c)));
  }
};

struct SlopeGradient {
  CAFFE_KERNEL;
  Input input, gradient;

  template <int L>
  CAFFE_INLINE Pack<L> at(Index, Index item, Index pixel, Index c) const {
    const Pack<L> x = input.load<L>(item, pixel, c);
    return where_negative(x, x * gradient.load<L>(item, pixel, c), Pack<L>{});
  }
};

}  // namespace caffe

#ifndef CAFFE_DEVICE_CODE

#include "caffe/filler.hpp"

namespace caffe {

class PReLULayer : public Layer {
 public:
  TypeTraits type_traits() const override { return kElementwise; }
  LayerTraits traits() const override { return {.in_place = true}; }
  OperatorTraits operator_traits() const override {
    return {.any_layout = true, .leaks_channels = !is_shared(), .by_item = true};
  }

  void setup(const Blobs& bottom, const Blobs&) override {
    const Shape shape = is_shared() ? Shape{} : Shape{bottom[0]->shape().size_or_one(1)};
    fill_or(add_blob(shape), params().message("prelu_param"), "filler", 0.25f, draw_random());
  }

  void reshape(const Blobs& bottom, const Blobs& top) override {
    const Shape& shape = bottom[0]->shape();
    require(shape.axes() >= 2 && (is_shared() || shape[1] == blobs()[0]->count()),
            "a bottom of shape ", shape, " does not fit ", blobs()[0]->count(), " slopes");
    top[0]->reshape_like(*bottom[0]);
  }

  void forward(Recorder& recorder, const Ports& ports) const override {
    leak(recorder, ports, ports.bottom[0].read_data(), ports.top[0].write_data().tensor);
  }

  void backward(Recorder& recorder, const Ports& ports) const override {
    const Port &bottom = ports.bottom[0], &top = ports.top[0];
    add_channel_gradient(recorder, ports.param[0], top,
                         SlopeGradient{bottom.read_data(), top.read_diff()});
    if (bottom.wants_gradient) leak(recorder, ports, top.read_diff(), bottom.write_diff().tensor);
  }

 private:
  bool is_shared() const { return params().message("prelu_param").flag("channel_shared"); }

  void leak(Recorder& recorder, const Ports& ports, Input from, Tensor<float> to) const {
    const Port& bottom = ports.bottom[0];
    const Input slopes = values_by_channel(ports.param[0], from.channels);
    map_pixels(recorder, bottom.shape[0], bottom.geometry(), to,
               Leak{from, bottom.read_data(), slopes, to});
  }
};

REGISTER_LAYER_CLASS(PReLU);

}  // namespace caffe

#endif
