#include "caffe/channelwise.hpp"
#include "caffe/kernel/convolution.hpp"
#include "core/window_tables.hpp"

namespace caffe {

struct TapsFirst {
  CAFFE_KERNEL;
  Index channels, taps;
  bool flips;
  const float* from;
  float* to;
  CAFFE_INLINE void operator()(Index, Index tap, Index c) const {
    to[tap * channels + c] = from[c * taps + (flips ? taps - 1 - tap : tap)];
  }
};

// Some targets of one class, which share the loads of the weights. The last may repeat.
struct DepthwiseTile {
  static constexpr int kTargets = 4;
  Array<Target, kTargets> targets;
  Int64 first_term, end_term;
};

struct DepthwiseCorrelation {
  CAFFE_KERNEL;
  Index row_tiles;
  const DepthwiseTile* tiles;
  const Term* terms;
  Input source, weights;
  ChannelAffine affine;
  Epilogue target;

  template <int L>
  CAFFE_INLINE void at(Index item, Index row, Index column, Index c) const {
    const DepthwiseTile& tile = tiles[row * row_tiles + column];
    Array<Pack<L>, DepthwiseTile::kTargets> totals{};
    for (Index t = Index(tile.first_term); t < tile.end_term; ++t) {
      const Pack<L> weight = weights.load<L>(0, Index(terms[t].row), c);
      const Index offset = source.offset(item, 0, c) + Index(terms[t].offset);
      CAFFE_UNROLL
      for (int i = 0; i < DepthwiseTile::kTargets; ++i) {
        totals[i] =
            totals[i] + weight * source.load_at<L>(offset + Index(tile.targets[i].offset), c);
      }
    }
    CAFFE_UNROLL
    for (int i = 0; i < DepthwiseTile::kTargets; ++i) {
      target.store(item, Index(tile.targets[i].pixel), c,
                   affine.apply(totals[i], 0, source.channels, c));
    }
  }
};

// A "pixel" of this term is a row of output pixels.
struct DepthwiseProducts {
  CAFFE_KERNEL;
  Window window;
  Input input, gradient;

  template <int L>
  CAFFE_INLINE Pack<L> at(Index tap, Index item, Index row, Index c) const {
    const Axis& columns = window.axes[2];
    const Index z = window.target_size(0) == 1 ? 0 : quotient(row, window.target_size(1));
    const Window::Part shift = window.shift(window.tap_at(tap));
    const Window::Part origin = window.origin({z, row - z * window.target_size(1), 0});
    if (!window.connects(origin, shift, 0) || !window.connects(origin, shift, 1)) return Pack<L>{};
    const Index left = origin.at[2] + shift.at[2];
    const Index end =
        min(columns.output,
            quotient(max(columns.input - left + columns.stride - 1, 0), columns.stride));
    Pack<L> even{}, odd{};
    for (Index x = quotient(max(-left, 0) + columns.stride - 1, columns.stride); x < end; ++x) {
      const Pack<L> sum =
          odd + input.load<L>(item, origin.pixel + shift.pixel + x * columns.stride, c) *
                    gradient.load<L>(item, row * columns.output + x, c);
      odd = even, even = sum;  // two chains of additions, which can overlap
    }
    return even + odd;
  }
};

}  // namespace caffe

#ifndef CAFFE_DEVICE_CODE

#include <algorithm>

#include "backend/cpu/real_products.hpp"
#include "ops/depthwise.hpp"

namespace caffe {

namespace {

// At stride 1, a transposed window is a plain one with its taps in reverse.
bool turn_forward(Window& window) {
  const auto turns = [](const Axis& x) {
    return x.stride == 1 && x.pad <= (x.kernel - 1) * x.dilation;
  };
  if (!window.transposed || !std::ranges::all_of(window.axes.items, turns)) return false;
  for (Axis& axis : window.axes.items) {
    std::swap(axis.input, axis.output);
    axis.pad = (axis.kernel - 1) * axis.dilation - axis.pad;
  }
  window.transposed = false;
  return true;
}

}  // namespace

void correlate_depthwise(Recorder& recorder, Correlation product) {
  Window& window = product.shape.window;
  const bool on_cpu = !recorder.backend()->is_gpu(), flips = on_cpu && turn_forward(window);
  const Index channels = product.shape.groups, taps = window.taps();
  float* const weights = recorder.scratch(taps * channels);
  recorder.map(Extent{1, taps, channels},
               TapsFirst{channels, taps, flips, product.weights, weights});
  product.weights = weights;
  if (on_cpu && cpu::record_depthwise(recorder, product)) return;
  const WindowTables tables = tabulate(window, 1, 0, product.source.pixel_stride);
  std::vector<DepthwiseTile> tiles;
  for (const PixelClass& c : tables.classes) {
    for (Index first = 0; first < c.targets; first += DepthwiseTile::kTargets) {
      DepthwiseTile& tile =
          tiles.emplace_back(DepthwiseTile{{}, c.first_term, c.first_term + c.terms});
      for (int i = 0; i < DepthwiseTile::kTargets; ++i) {
        tile.targets[i] = tables.targets[c.first_target + min(first + i, c.targets - 1)];
      }
    }
  }
  // In the image's order, so that neighbours find their sources in the cache.
  std::ranges::sort(tiles, {}, [](const DepthwiseTile& tile) { return tile.targets[0].pixel; });
  const Index count = std::ssize(tiles), row = largest_divisor(count, 16);
  recorder.map_channels({product.shape.items, count / row, row, channels}, product.target.tensor,
                        DepthwiseCorrelation{row,
                                             recorder.constant(tiles),
                                             recorder.constant(tables.terms),
                                             product.source,
                                             {weights, channels, 0, 1, channels},
                                             product.affine,
                                             product.target},
                        taps * DepthwiseTile::kTargets);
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
