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

}  // namespace caffe

#ifndef CAFFE_DEVICE_CODE

#include "ops/scale_items.hpp"

namespace caffe {

void ScaleItems::forward(Recorder& recorder, const Ports& ports) const {
  const Port &a = ports.bottom[factors_], &x = ports.bottom[1 - factors_];
  const Input summand = ports.bottom.size() > 2 ? ports.bottom[2].read_data() : Input{};
  const Epilogue to = ports.top[0].write_data();
  map_pixels(recorder, x.shape[0], x.geometry(), to.tensor,
             ScaleItemChannels{a.read_data(), x.read_data(), summand, to});
}

void ScaleItems::backward(Recorder& recorder, const Ports& ports) const {
  const Port &a = ports.bottom[factors_], &x = ports.bottom[1 - factors_];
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
  if (ports.bottom.size() > 2 && ports.bottom[2].wants_gradient) pass_on(gradient, ports.bottom[2]);
}

}  // namespace caffe

#endif
