#include "caffe/channelwise.hpp"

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

struct AddTotal {
  CAFFE_KERNEL;
  Accumulator gradient;
  CAFFE_INLINE void operator()(Index, float total) const { gradient.add(0, total); }
};

}  // namespace caffe

#ifndef CAFFE_DEVICE_CODE

#include "caffe/filler.hpp"

namespace caffe {

class PReLULayer : public Layer {
 public:
  TypeTraits type_traits() const override { return kElementwise; }
  LayerTraits traits() const override { return {.in_place = true}; }
  OperatorTraits operator_traits() const override { return {.any_layout = true}; }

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
    const Port &bottom = ports.bottom[0], &top = ports.top[0], &slopes = ports.param[0];
    if (slopes.wants_gradient) {
      const Accumulator gradient = recorder.accumulator(slopes.diff);
      const Accumulator each =
          is_shared() ? Accumulator{recorder.scratch(top.shape[1]), true} : gradient;
      sum_channels(recorder, top.shape[0], top.geometry(), 1,
                   SlopeGradient{bottom.read_data(), top.read_diff()}, AddToGradient{each});
      if (is_shared()) recorder.sum(top.shape[1], Load{each.data}, AddTotal{gradient});
    }
    if (bottom.wants_gradient) leak(recorder, ports, top.read_diff(), bottom.write_diff().tensor);
  }

 private:
  bool is_shared() const { return params().message("prelu_param").flag("channel_shared"); }

  void leak(Recorder& recorder, const Ports& ports, Input from, Tensor<float> to) const {
    const Port& bottom = ports.bottom[0];
    const Input slopes{ports.param[0].data, from.channels, 0, !is_shared(), 0};
    map_pixels(recorder, bottom.shape[0], bottom.geometry(), to,
               Leak{from, bottom.read_data(), slopes, to});
  }
};

REGISTER_LAYER_CLASS(PReLU);

}  // namespace caffe

#endif
