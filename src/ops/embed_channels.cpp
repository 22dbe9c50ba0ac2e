#include "caffe/kernel/tensor.hpp"

namespace caffe {

// The weights of ITU-R BT.601, for red in component 1.
CAFFE_INLINE float luma(int component) {
  return component == 1 ? 0.299f : component == 2 ? 0.587f : 0.114f;
}

struct PlaceChannels {
  CAFFE_KERNEL;
  int first, step;
  bool luminance;
  Input from;
  Tensor<float> to;

  CAFFE_INLINE void operator()(Index, Index n, Index pixel) const {
    Quad q{};
    CAFFE_UNROLL
    for (int component = 0; component < 4; ++component) {
      const Index c = (component - first) * step;
      if (c >= 0 && c < from.channels) q.lanes[component] = from.data[from.offset(n, pixel, c)];
    }
    if (luminance) q.lanes[0] = luma(1) * q.lanes[1] + luma(2) * q.lanes[2] + luma(3) * q.lanes[3];
    to.store(n, pixel, 0, q);
  }
};

struct PickChannels {
  CAFFE_KERNEL;
  int first, step;
  bool luminance;
  Input from;
  Tensor<float> to;

  CAFFE_INLINE void operator()(Index n, Index c, Index pixel) const {
    const int component = first + int(c) * step;
    const float real = luminance ? luma(component) * from.data[from.offset(n, pixel, 0)] : 0;
    to.data[to.offset(n, pixel, c)] = from.data[from.offset(n, pixel, component)] + real;
  }
};

}  // namespace caffe

#ifndef CAFFE_DEVICE_CODE

#include "caffe/ops/embed_channels.hpp"

namespace caffe {

void EmbedChannels::forward(Recorder& recorder, const Ports& ports) const {
  const Port& bottom = ports.bottom[0];
  recorder.map(
      Extent{1, bottom.shape[0], bottom.shape.count(2)},
      PlaceChannels{first, step, luminance, bottom.read_data(), ports.top[0].write_data().tensor},
      1, 4);
}

void EmbedChannels::backward(Recorder& recorder, const Ports& ports) const {
  const Port& bottom = ports.bottom[0];
  if (!bottom.wants_gradient) return;
  recorder.map(
      Extent{bottom.shape[0], bottom.shape[1], bottom.shape.count(2)},
      PickChannels{first, step, luminance, ports.top[0].read_diff(), bottom.write_diff().tensor});
}

}  // namespace caffe

#endif
