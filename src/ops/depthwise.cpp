#include "caffe/channelwise.hpp"
#include "caffe/device/convolution.hpp"

namespace caffe {

struct TapsFirst {
  CAFFE_KERNEL;
  Index channels, taps;
  const float* from;
  float* to;
  CAFFE_INLINE void operator()(Index, Index tap, Index c) const {
    to[tap * channels + c] = from[c * taps + tap];
  }
};

struct DepthwiseCorrelation {
  CAFFE_KERNEL;
  Window window;
  Input source, weights;
  const float* bias;
  Output target;

  template <int L>
  CAFFE_INLINE void at(Index item, Index row, Index x, Index c) const {
    const Index z = quotient(row, window.target_size(1)) * (window.target_size(0) > 1);
    const Window::Part origin = window.origin({z, row - z * window.target_size(1), x});
    Pack<L> total = bias ? per_channel(bias, source.channels).load<L>(0, 0, c) : Pack<L>{};
    Coordinates tap{};
    Index index = 0;
    for (tap[0] = 0; tap[0] < window.axes[0].kernel; ++tap[0]) {
      for (tap[1] = 0; tap[1] < window.axes[1].kernel; ++tap[1]) {
        for (tap[2] = 0; tap[2] < window.axes[2].kernel; ++tap[2], ++index) {
          const Window::Part shift = window.shift(tap);
          if (!window.connects(origin, shift)) continue;
          total = total + source.load<L>(item, origin.pixel + shift.pixel, c) *
                              weights.load<L>(0, index, c);
        }
      }
    }
    target.store(item, row * window.target_size(2) + x, c, total);
  }
};

// A "pixel" of this term is a row of output pixels.
struct DepthwiseProducts {
  CAFFE_KERNEL;
  Window window;
  Input input, gradient;

  template <int L>
  CAFFE_INLINE Pack<L> at(Index tap, Index item, Index row, Index c) const {
    const Index width = window.target_size(2), z = quotient(row, window.target_size(1));
    const Window::Part shift = window.shift(window.tap_at(tap));
    Pack<L> total{};
    for (Index x = 0; x < width; ++x) {
      const Window::Part origin = window.origin({z, row - z * window.target_size(1), x});
      if (!window.connects(origin, shift)) continue;
      total = total + input.load<L>(item, origin.pixel + shift.pixel, c) *
                          gradient.load<L>(item, row * width + x, c);
    }
    return total;
  }
};

}  // namespace caffe

#ifndef CAFFE_DEVICE_CODE

#include "ops/depthwise.hpp"

namespace caffe {

void correlate_depthwise(Recorder& recorder, const Correlation& product) {
  const Window& window = product.shape.window;
  const Index channels = product.shape.groups, taps = window.taps();
  float* const weights = recorder.scratch(taps * channels);
  recorder.map(Extent{1, taps, channels}, TapsFirst{channels, taps, product.weights, weights});
  const Index width = window.target_size(2);
  recorder.map_channels({product.shape.items, window.targets() / width, width, channels},
                        product.target.tensor,
                        DepthwiseCorrelation{window,
                                             product.source,
                                             {weights, channels, 0, 1, channels},
                                             product.bias,
                                             product.target},
                        taps);
}

void depthwise_weight_gradient(Recorder& recorder, const WeightGradient& product, float* gradient) {
  const Window& window = product.shape.window;
  sum_channels(recorder, product.shape.items,
               {product.shape.groups, window.targets() / window.target_size(2)}, window.taps(),
               DepthwiseProducts{window, product.input, product.output_gradient},
               AddToGradient{recorder.accumulator(gradient), window.taps()});
}

}  // namespace caffe

#endif
