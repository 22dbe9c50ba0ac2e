#include "caffe/channelwise.hpp"

namespace caffe {

struct ScaleItemChannels {
  CAFFE_KERNEL;
  Input factors, from, summand;  // the last may be absent
  Epilogue to;

  template <int L>
  CAFFE_INLINE void at(Index item, Index pixel, Index c) const {
    const Pack<L> product = factors.load<L>(item, 0, c) * from.load<L>(item, pixel, c);
    to.store(item, pixel, c,
             summand.channels ? product + summand.load<L>(item, pixel, c) : product);
  }
};

// Each item is a sum of its own.
struct ItemProducts {
  CAFFE_KERNEL;
  Elements products;

  template <int L>
  CAFFE_INLINE Pack<L> at(Index item, Index, Index pixel, Index c) const {
    return products.at<L>(0, item, pixel, c);
  }
};

#ifndef CAFFE_DEVICE_CODE

// SENet's a x + y, where a has one value for each channel of each item.
class AxpyLayer : public Layer {
 public:
  TypeTraits type_traits() const override { return {.keeps_channel_order = true}; }
  LayerTraits traits() const override { return {.bottoms = {3, 3}}; }
  OperatorTraits operator_traits() const override {
    return {.any_layout = true, .absorbs_rectifiers = true};
  }

  void reshape(const Blobs& bottom, const Blobs& top) override {
    const Shape &a = bottom[0]->shape(), &x = bottom[1]->shape(), &y = bottom[2]->shape();
    require(x == y, "the second and third bottom have different shapes: ", x, " and ", y);
    require(x.axes() >= 2 && a.slice(0, 2) == x.slice(0, 2) && a.count(2) == 1,
            "the first bottom, of shape ", a, ", must have one value for each item and channel of ",
            x);
    top[0]->reshape_like(*bottom[1]);
  }

  void forward(Recorder& recorder, const Ports& ports) const override {
    const Port &a = ports.bottom[0], &x = ports.bottom[1], &y = ports.bottom[2];
    const Epilogue to = ports.top[0].write_data();
    map_pixels(recorder, x.shape[0], x.geometry(), to.tensor,
               ScaleItemChannels{a.read_data(), x.read_data(), y.read_data(), to});
  }

  void backward(Recorder& recorder, const Ports& ports) const override {
    const Port &a = ports.bottom[0], &x = ports.bottom[1], &y = ports.bottom[2];
    const Index items = x.shape[0];
    const Input gradient = ports.top[0].read_diff();
    const auto pass_on = [&](Input from, const Port& port) {
      const Epilogue to = port.write_diff();
      map_pixels(recorder, items, port.geometry(), to.tensor,
                 Affine{from, nullptr, nullptr, nullptr, to});
    };
    if (a.wants_gradient) {
      float* const sums = recorder.scratch(a.count());
      sum_channels(recorder, 1, x.geometry(), items, ItemProducts{{gradient, x.read_data()}},
                   AddToGradient{{sums, true}, items});
      pass_on({sums, gradient.channels, 1, items, 0}, a);
    }
    if (x.wants_gradient) {
      const Epilogue to = x.write_diff();
      map_pixels(recorder, items, x.geometry(), to.tensor,
                 ScaleItemChannels{a.read_data(), gradient, {}, to});
    }
    if (y.wants_gradient) pass_on(gradient, y);
  }
};

REGISTER_LAYER_CLASS(Axpy);

#endif

}  // namespace caffe
