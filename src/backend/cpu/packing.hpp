// Puts weights, inputs and gradients in the form that the micro-kernel reads.
#pragma once

#include "backend/cpu/squares.hpp"
#include "backend/cpu/tile.hpp"

namespace caffe::cpu {
namespace {

// Floats in a packed operand for each real channel.
template <int Element>
constexpr int kGrowth = Element == 1 ? 1 : 2;

// The real channels of a panel, without its padding.
template <int Element>
CAFFE_INLINE Range channels_of(const Panels& panels, Index panel, Index channels) {
  const Index first = panel * panels.panel_floats / kGrowth<Element>;
  return {first, min(panels.width(panel) / kGrowth<Element>, channels - first), 1};
}

// An odd count of cache lines, so that planes this far apart fall in different sets.
CAFFE_INLINE Index spaced_floats(Index floats) { return (ceil_div(floats, 16) | 1) * 16; }

CAFFE_INLINE void zero(float* to, Index count) { __builtin_memset(to, 0, count * sizeof(float)); }

template <int L>
CAFFE_INLINE void store_strip(const Strip<L>& strip, float* to, Index plane) {
  CAFFE_UNROLL
  for (int point = 0; point < kPoints; ++point) strip[point].store(to + point * plane);
}

// Where a tap's rows go among those of a panel. A strip's points take the places of its taps.
CAFFE_INLINE Index slot_of(const PackWeightsJob& job, Index tap) {
  const Index taps = job.winograd.taps, row = quotient(tap, taps), column = tap - row * taps;
  return (job.shape.window.transposed ? taps - 1 - column : column) * job.point_slots + row;
}

// Whole vectors of plain real weights, by transposing squares.
CAFFE_INLINE void pack_real_rows(const PackWeightsJob& job, Index group, Range sources,
                                 Range targets, float* panel, Index width) {
  const Convolution& shape = job.shape;
  const Index taps = shape.window.taps(), length = shape.filter.output_stride;
  const float* const blob = job.weights + group * shape.outputs * length;
  Array<Vector, kLanes> square;
  for (Index t = 0; t < targets.count; t += kLanes) {
    if (!shape.window.transposed) {
      Index source = sources.first, tap = 0;
      for (Index k = sources.first * taps; k < (sources.first + sources.count) * taps;
           k += kLanes) {
        for (int i = 0; i < kLanes; ++i)
          square[i] = Vector::load(blob + (targets.first + t + i) * length + k);
        transpose(square);
        for (int i = 0; i < kLanes; ++i) {
          square[i].store(panel + (slot_of(job, tap) * shape.inputs + source) * width + t);
          if (++tap == taps) tap = 0, ++source;
        }
      }
      continue;
    }
    for (Index source = sources.first; source < sources.first + sources.count; ++source) {
      const float* const from = blob + source * length + (targets.first + t) * taps;
      for (Index tap = 0; tap < taps; ++tap) {
        float* const to = panel + (slot_of(job, tap) * shape.outputs + source) * width + t;
        if (taps == 1) Vector::load(from).store(to);
        for (int i = 0; taps > 1 && i < kLanes; ++i) to[i] = from[i * taps + tap];
      }
    }
  }
}

template <int Element>
CAFFE_INLINE void pack_any_rows(const PackWeightsJob& job, Index group, Range sources,
                                Range targets, float* panel, Index width) {
  const Convolution& shape = job.shape;
  const Index begin = sources.first, end = begin + sources.count;
  const Index count = elements(job.algebra, targets.count);
  for (Index tap = 0; tap < shape.window.taps(); ++tap) {
    float* const first =
        panel + slot_of(job, tap) * elements(job.algebra, shape.source_channels()) * width;
    const auto row = [&](Index source) { return first + source * width; };
    const auto pack = [&](Index source, Index i) {
      if constexpr (Element == 1) {
        row(source)[i] = shape.real_weight(job.weights, group, targets.first + i, source, tap);
      } else {
        const Quad w =
            shape.quaternion_weight(job.weights, group, targets.first / 4 + i, source, tap);
        store_mixed(mix_left(w), row(source) + 8 * i);
      }
    };
    for (Index source = begin; source < end; ++source) Vector{}.store(row(source) + width - kLanes);
    // The inner loop follows the blob's rows, which may all fall in one set of the cache.
    if (shape.window.transposed) {
      for (Index source = begin; source < end; ++source) {
        for (Index i = 0; i < count; ++i) pack(source, i);
      }
    } else {
      for (Index i = 0; i < count; ++i) {
        for (Index source = begin; source < end; ++source) pack(source, i);
      }
    }
  }
}

// In place. A point's plane, like a tap's, is at column * (Side + 2) + row.
template <int Side>
CAFFE_INLINE void transform_squares(float* first, Index floats, Index plane) {
  for (float* at = first; at != first + floats; at += kLanes) {
    const auto place = [&](int row, int column) {
      return at + (column * (Side + 2) + row) * plane;
    };
    along_both_axes<3, Side + 2, kLanes>(
        [&](int row, int column) { return Vector::load(place(row, column)); },
        [](const auto& taps) { return taps_at_points<Side, kLanes>(taps); },
        [&](int row, const Points<Side, kLanes>& values) {
          for (int column = 0; column < Side + 2; ++column)
            values[column].store(place(row, column));
        });
  }
}

template <int Element>
CAFFE_INLINE void run(const PackWeightsJob& job, Index unit) {
  const Index channels = elements(job.algebra, job.shape.source_channels());
  const Index blocks = ceil_div(channels, PackWeightsJob::kBlock);
  const Index begin = unit % blocks * PackWeightsJob::kBlock;
  const Range sources{begin, min(PackWeightsJob::kBlock, channels - begin), 1};
  const Index panel = unit / blocks % job.panels.count();
  const Index group = unit / blocks / job.panels.count(), width = job.panels.width(panel);
  const Range targets = channels_of<Element>(job.panels, panel, job.shape.target_channels());
  float* const first = job.packed + group * job.panels.size() + job.panels.start(panel);
  Element == 1 && job.shape.has_real_rows() && sources.count % kLanes == 0 &&
          targets.count % kLanes == 0
      ? pack_real_rows(job, group, sources, targets, first, width)
      : pack_any_rows<Element>(job, group, sources, targets, first, width);
  if (!job.winograd.used()) return;
  if (job.square_side) {
    const auto transform = job.square_side == 2 ? transform_squares<2> : transform_squares<4>;
    return transform(first + begin * width, sources.count * width, channels * width);
  }
  const Index plane = job.point_slots * channels * width;
  for (Index slot = 0; slot < job.point_slots; ++slot) {
    float* const rows = first + (slot * channels + begin) * width;
    for (float* at = rows; at != rows + sources.count * width; at += kLanes) {
      store_strip(
          evaluate<kLanes>(job.winograd.taps, [&](int k) { return Vector::load(at + k * plane); }),
          at, plane);
    }
  }
}

// Copies a run of pixels, channels-last, as right-hand factors.
template <int Element, bool Conjugate>
CAFFE_INLINE void pack_pixels(Input from, Index item, Index pixel, Index pixels, float* to) {
  if (from.channel_stride == 1 && from.pixel_stride == from.channels) {
    from.channels *= pixels;  // one long pixel fills the vectors better
    pixels = 1;
  }
  for (Index p = pixel; p < pixel + pixels; ++p, to += from.channels * kGrowth<Element>) {
    each_pack<kLanes>(from.channels, [&]<int L>(Index c) {
      const Pack<L> values = from.load<L>(item, p, c);
      if constexpr (Element == 1) {
        Tensor<float>{to, from.channels, 0, 1, 0}.store(0, 0, c, values);
      } else {
        store_mixed(mix_right(Conjugate ? conjugate(values) : values), to + 2 * c);
      }
    });
  }
}

// A chunk's packed pixels, with a plane for each point, and the room to prepare a row of them.
struct PackedPixels {
  PackedPixels(const Winograd& winograd, Index pixel_floats, Index pixels)
      : winograd(winograd),
        pixel_floats(pixel_floats),
        plane(spaced_floats(pixels * pixel_floats)) {}

  CAFFE_INLINE Index floats() const { return winograd.points() * plane + line_floats(); }
  CAFFE_INLINE Index line_floats() const {
    return round_up(winograd.bordered() * pixel_floats, 16);
  }
  CAFFE_INLINE float* line() const { return data + winograd.points() * plane; }

  // Whole rows of an item go to `pixel` onwards. The line's border must be zero.
  template <int Element, bool Conjugate>
  CAFFE_INLINE void pack(Input from, Index item, Index first, Index count, Index pixel) const {
    float* to = data + pixel * pixel_floats;
    if (!winograd.used()) return pack_pixels<Element, Conjugate>(from, item, first, count, to);
    const Index step = from.channels * kGrowth<Element>, border = max(winograd.pad, 0);
    for (Index row = first; row < first + count; row += winograd.sources) {
      pack_pixels<Element, Conjugate>(from, item, row, winograd.sources, line() + border * step);
      for (Index x = 0; x < winograd.targets; x += winograd.width(), to += pixel_floats) {
        const float* const sources = line() + (border - winograd.pad + x) * step;
        const auto transform = [&]<int L>(Index c) {
          Strip<L> strip;
          CAFFE_UNROLL
          for (int i = 0; i < kPoints; ++i) strip[i] = Pack<L>::load(sources + i * step + c);
          store_strip(spread(strip), to + c, plane);
        };
        Index c = 0;
        for (; c + kLanes <= pixel_floats; c += kLanes) transform.template operator()<kLanes>(c);
        each_pack<min(kLanes, 8)>(pixel_floats - c,
                                  [&]<int L>(Index i) { transform.template operator()<L>(c + i); });
      }
    }
  }

  Winograd winograd;
  Index pixel_floats, plane;
  float* data = nullptr;
};

// Copies an item into the middle of an image whose border is already zero.
template <int Element>
CAFFE_INLINE void pack_padded(const WeightGradientJob& job, Input from, Index item,
                              const PackedPixels& to, Index first) {
  const Window& window = job.product.shape.window;
  const auto& [planes, rows, columns] = window.axes.items;
  const Index column_pad = job.winograd.used() ? 0 : columns.pad;
  const Index together = column_pad == 0 ? rows.input : 1;
  for (Index z = 0; z < planes.input; ++z) {
    for (Index y = 0; y < rows.input; y += together) {
      const Index row = (z + planes.pad) * job.padded.source_size(1) + y + rows.pad;
      to.pack<Element, true>(from, item, (z * rows.input + y) * columns.input,
                             together * columns.input,
                             first + row * job.padded.source_size(2) + column_pad);
    }
  }
}

// Copies some items' output gradients into a panel as left-hand factors, and adds them to `bias`.
template <int Element>
CAFFE_INLINE void pack_gradients(const WeightGradientJob& job, Input from, Range items,
                                 Range channels, Index width, float* to, float* bias) {
  const Winograd& winograd = job.winograd;
  const Index pixels = job.product.shape.window.targets(),
              plane = spaced_floats(job.panels.rows * width);
  each_pack<kLanes>(channels.count, [&]<int L>(Index c) {
    Pack<L> total = Pack<L>::load(bias + c);
    float* row = to + c * kGrowth<Element>;
    const auto store = [](Pack<L> values, float* at) {
      Element == 1 ? values.store(at) : store_mixed(mix_left(values), at);
    };
    for (Index item = items.first; item < items.first + items.count; ++item) {
      const auto load = [&](Index pixel) {
        const Pack<L> values = from.load<L>(item, pixel, channels.first + c);
        total = total + values;
        return values;
      };
      if (!winograd.used()) {
        for (Index p = 0; p < pixels; ++p, row += width) store(load(p), row);
        continue;
      }
      for (Index p = 0; p < pixels; p += winograd.targets) {
        for (Index x = 0; x < winograd.targets; x += winograd.width(), row += width) {
          const Strip<L> values = evaluate<L>(winograd.width(), [&](int k) {
            return x + k < winograd.targets ? load(p + x + k) : Pack<L>{};
          });
          CAFFE_UNROLL
          for (int point = 0; point < kPoints; ++point) store(values[point], row + point * plane);
        }
      }
    }
    total.store(bias + c);
  });
}

}  // namespace
}  // namespace caffe::cpu
