// Building blocks for layers that treat each channel alike at every pixel, in either layout.
#pragma once

#include "caffe/layer.hpp"

namespace caffe {

// One value for each channel.
CAFFE_INLINE Input per_channel(const float* values, Index channels) {
  return {values, channels, 0, 1, 0};
}

template <class F>
struct AtPixel {
  CAFFE_KERNEL;
  Index width;
  F functor;

  template <int L>
  CAFFE_INLINE void at(Index item, Index y, Index x, Index channel) const {
    functor.template at<L>(item, y * width + x, channel);
  }
};

// to = (from - centre) * scale + shift. Any of the three may be null.
struct Affine {
  CAFFE_KERNEL;
  Input from;
  const float *centre, *scale, *shift;
  Output to;

  template <int L>
  CAFFE_INLINE void at(Index item, Index pixel, Index c) const {
    Pack<L> value = from.load<L>(item, pixel, c);
    if (centre) value = value - per_channel(centre, from.channels).load<L>(0, 0, c);
    if (scale) value = value * per_channel(scale, from.channels).load<L>(0, 0, c);
    if (shift) value = value + per_channel(shift, from.channels).load<L>(0, 0, c);
    to.store(item, pixel, c, value);
  }
};

// Terms for sum_channels: the elements, or their products with those of another tensor.
struct Elements {
  CAFFE_KERNEL;
  Input values, factors = {};

  template <int L>
  CAFFE_INLINE Pack<L> at(Index /*sum*/, Index item, Index pixel, Index c) const {
    const Pack<L> value = values.load<L>(item, pixel, c);
    return factors.channels ? value * factors.load<L>(item, pixel, c) : value;
  }
};

struct AddToGradient {
  CAFFE_KERNEL;
  Accumulator gradient;
  Index sums = 1;  // for each channel

  CAFFE_INLINE void operator()(Index sum, Index c, float total) const {
    gradient.add(c * sums + sum, total);
  }
};

template <class Term>
struct SumPixelChunks {
  CAFFE_KERNEL;
  Index items, pixels, chunk;
  Term term;
  Tensor<float> partials;

  template <int L>
  CAFFE_INLINE void at(Index part, Index sum, Index, Index c) const {
    Pack<L> total{};
    Index item = quotient(part * chunk, pixels), pixel = part * chunk - item * pixels;
    for (Index i = 0; i < chunk && item < items; ++i) {
      total = total + term.template at<L>(sum, item, pixel, c);
      if (++pixel == pixels) pixel = 0, ++item;
    }
    partials.store(part, sum, c, total);
  }
};

template <class Finish>
struct SumChannelParts {
  CAFFE_KERNEL;
  Index parts;
  Input partials;
  Finish finish;

  template <class Team>
  CAFFE_INLINE void operator()(Index, Index sum, Index c, Team team) const {
    float total = 0;
    for (Index part = team.rank; part < parts; part += team.size) {
      total += partials.data[partials.offset(part, sum, c)];
    }
    total = team.sum(total);
    if (team.rank == 0) finish(sum, c, total);
  }
};

#ifndef CAFFE_DEVICE_CODE

// Calls functor.at<L>(item, pixel, channel) over a tensor.
template <class F>
void map_pixels(Recorder& recorder, Index items, Port::Geometry geometry,
                const Tensor<float>& written, const F& functor) {
  Index width = 64;
  while (geometry.pixels % width != 0) --width;
  recorder.map_channels({items, geometry.pixels / width, width, geometry.channels}, written,
                        AtPixel<F>{width, functor});
}

// For each of `sums` sums and each channel, adds term.at<L>(sum, item, pixel, channel) over items
// and pixels in a fixed order, and calls finish(sum, channel, total).
template <class Term, class Finish>
void sum_channels(Recorder& recorder, Index items, Port::Geometry geometry, Index sums,
                  const Term& term, const Finish& finish) {
  const auto [channels, pixels] = geometry;
  constexpr Index kGpuThreads = 1 << 16, kCpuChunk = 256;
  const Index chunk = recorder.backend()->is_gpu()
                          ? greater(items * pixels * sums * ceil_div(channels, 4) / kGpuThreads, 8)
                          : kCpuChunk;
  const Index parts = ceil_div(items * pixels, chunk);
  const Tensor<float> partials{recorder.scratch(parts * sums * channels), channels, sums * channels,
                               1, channels};
  recorder.map_channels({parts, sums, 1, channels}, partials,
                        SumPixelChunks<Term>{items, pixels, chunk, term, partials}, chunk);
  recorder.map(Extent{1, sums, channels},
               SumChannelParts<Finish>{parts, partials.readonly(), finish}, greater(parts, 1));
}

#endif

}  // namespace caffe
