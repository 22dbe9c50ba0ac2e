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
  Epilogue to;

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

// A term gives one pack, or an array of packs that are summed in the same pass.
template <int L>
CAFFE_INLINE Array<Pack<L>, 1> as_array(Pack<L> pack) {
  return {pack};
}
template <int L, int N>
CAFFE_INLINE Array<Pack<L>, N> as_array(Array<Pack<L>, N> packs) {
  return packs;
}

// A part is some strips of pixels, which one thread takes in turn.
template <class Term, int N>
struct SumPixelStrips {
  CAFFE_KERNEL;
  Index count, pixels, strips, strip_length;
  Term term;
  Tensor<float> partials;

  template <int L>
  CAFFE_INLINE void at(Index part, Index sum, Index strip, Index c) const {
    Array<Pack<L>, N> totals{};
    const Index first = (part * strips + strip) * strip_length;
    const Index length = min(strip_length, count - first);
    Index item = quotient(first, pixels), pixel = first - item * pixels;
    CAFFE_UNROLL_ON_GPU(4)
    for (Index i = 0; i < length; ++i) {
      const Array<Pack<L>, N> terms = as_array(term.template at<L>(sum, item, pixel, c));
      CAFFE_UNROLL
      for (int n = 0; n < N; ++n) totals[n] = totals[n] + terms[n];
      if (++pixel == pixels) pixel = 0, ++item;
    }
    CAFFE_UNROLL
    for (int n = 0; n < N; ++n) {
      if (strip > 0) totals[n] = totals[n] + partials.load<L>(part, sum * N + n, c);
      partials.store(part, sum * N + n, c, totals[n]);
    }
  }
};

template <class Finish, int N>
struct SumChannelParts {
  CAFFE_KERNEL;
  Index parts;
  Input partials;
  Finish finish;

  template <class Team>
  CAFFE_INLINE void operator()(Index, Index sum, Index quad, Team team) const {
    Array<Quad, N> totals{};
    CAFFE_UNROLL_ON_GPU(8)
    for (Index part = team.rank; part < parts; part += team.size) {
      CAFFE_UNROLL
      for (int n = 0; n < N; ++n)
        totals[n] = totals[n] + partials.load<4>(part, sum * N + n, 4 * quad);
    }
    CAFFE_UNROLL
    for (int i = 0; i < 4 * N; ++i)
      totals[i / 4].lanes[i % 4] = team.sum(totals[i / 4].lanes[i % 4]);
    // Up to four members finish a channel each.
    CAFFE_UNROLL_ON_GPU(1)
    for (int lane = team.rank; lane < 4; lane += team.size) {
      const Index c = 4 * quad + lane;
      if (c >= partials.channels) break;
      Array<float, N> own;
      CAFFE_UNROLL
      for (int n = 0; n < N; ++n) {
        const auto& lanes = totals[n].lanes;
        own[n] = lane == 0 ? lanes[0] : lane == 1 ? lanes[1] : lane == 2 ? lanes[2] : lanes[3];
      }
      if constexpr (N == 1) {
        finish(sum, c, own[0]);
      } else {
        finish(sum, c, own);
      }
    }
  }
};

#ifndef CAFFE_DEVICE_CODE

inline Index largest_divisor(Index number, Index most) {
  while (number % most != 0) --most;
  return most;
}

// Calls functor.at<L>(item, pixel, channel) over a tensor.
template <class F>
void map_pixels(Recorder& recorder, Index items, Port::Geometry geometry,
                const Tensor<float>& written, const F& functor) {
  const Index width = largest_divisor(geometry.pixels, 64);
  recorder.map_channels({items, geometry.pixels / width, width, geometry.channels}, written,
                        AtPixel<F>{width, functor});
}

// For each of `sums` sums and each channel, adds term.at<L>(sum, item, pixel, channel) over items
// and pixels in a fixed order, and calls finish(sum, channel, total). If the term is an array, so
// is the total.
template <class Term, class Finish>
void sum_channels(Recorder& recorder, Index items, Port::Geometry geometry, Index sums,
                  const Term& term, const Finish& finish) {
  constexpr int N = sizeof(term.template at<4>(0, 0, 0, 0)) / sizeof(Quad);
  constexpr Index kGpuThreads = 1 << 16, kMostGpuParts = 2048, kCpuStrip = 16, kCpuParts = 64;
  const auto [channels, pixels] = geometry;
  const Index count = items * pixels, quads = ceil_div(channels, 4);
  const bool on_gpu = recorder.backend()->is_gpu();
  // A CPU goes across all channels after each short strip, and so reads memory nearly in order.
  const Index length =
      on_gpu ? max(max(count * sums * quads / kGpuThreads, count / kMostGpuParts), 8) : kCpuStrip;
  const Index strips = on_gpu ? 1 : max(count / (length * kCpuParts), 4);
  const Index parts = ceil_div(count, length * strips), row = sums * N * channels;
  const Tensor<float> partials{recorder.scratch(parts * row), channels, row, 1, channels};
  recorder.map_channels({parts, sums, strips, channels}, partials,
                        SumPixelStrips<Term, N>{count, pixels, strips, length, term, partials},
                        length);
  recorder.map(Extent{1, sums, quads},
               SumChannelParts<Finish, N>{parts, partials.readonly(), finish}, max(parts, 1), 64);
}

#endif

}  // namespace caffe
