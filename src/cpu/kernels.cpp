// Built once for each instruction set, with CAFFE_KERNELS naming the result.
#include "caffe/contiguous.hpp"
#include "cpu/tile.hpp"

namespace caffe::cpu {
namespace {

// Floats in a packed operand for each real channel.
template <int Element>
constexpr int kGrowth = Element == 1 ? 1 : 2;

// The real channels of a panel, without its padding.
template <int Element>
CAFFE_INLINE Range channels_of(const Panels& panels, Index panel, Index channels) {
  const Index first = panel * panels.panel_floats / kGrowth<Element>;
  return {first, lesser(panels.width(panel) / kGrowth<Element>, channels - first), 1};
}

CAFFE_INLINE void zero(float* to, Index count) { __builtin_memset(to, 0, count * sizeof(float)); }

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
          square[i].store(panel + (tap * shape.inputs + source) * width + t);
          if (++tap == taps) tap = 0, ++source;
        }
      }
      continue;
    }
    for (Index source = sources.first; source < sources.first + sources.count; ++source) {
      const float* const from = blob + source * length + (targets.first + t) * taps;
      for (Index tap = 0; tap < taps; ++tap) {
        float* const to = panel + (tap * shape.outputs + source) * width + t;
        if (taps == 1) Vector::load(from).store(to);
        for (int i = 0; taps > 1 && i < kLanes; ++i) to[i] = from[i * taps + tap];
      }
    }
  }
}

template <int Element>
CAFFE_INLINE void run(const PackWeightsJob& job, Index unit) {
  const Convolution& shape = job.shape;
  const Index sources = elements(job.algebra, shape.source_channels());
  const Index blocks = ceil_div(sources, PackWeightsJob::kBlock);
  const Index begin = unit % blocks * PackWeightsJob::kBlock;
  const Index end = lesser(begin + PackWeightsJob::kBlock, sources);
  const Index panel = unit / blocks % job.panels.count();
  const Index group = unit / blocks / job.panels.count(), width = job.panels.width(panel);
  const Range targets = channels_of<Element>(job.panels, panel, shape.target_channels());
  const Index count = Element == 1 ? targets.count : targets.count / 4;
  float* const first = job.packed + group * job.panels.size() + job.panels.start(panel);
  if (Element == 1 && shape.has_real_rows() && (end - begin) % kLanes == 0 && count % kLanes == 0) {
    return pack_real_rows(job, group, {begin, end - begin, 1}, targets, first, width);
  }
  for (Index tap = 0; tap < shape.window.taps(); ++tap) {
    const auto row = [&](Index source) { return first + (tap * sources + source) * width; };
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

CAFFE_INLINE void prefetch(const Output& to, Index item, Index pixel, Range channels) {
  const auto fetch = [&](const auto& tensor) {
    if (tensor.channel_stride != 1) return;
    const float* const first = tensor.data + tensor.offset(item, pixel, channels.first);
    for (Index c = 0; c < channels.count; c += 16) __builtin_prefetch(first + c);
  };
  fetch(to.tensor), fetch(to.addend), fetch(to.gating_outputs);
}

template <int Element>
CAFFE_INLINE void run(const CorrelationJob& job, Index unit) {
  const Convolution& shape = job.product.shape;
  const Index chunks = ceil_div(shape.items, job.chunk_items);
  const Index share = unit % job.shares, group = unit / job.shares % shape.groups;
  const Index chunk = unit / job.shares / shape.groups;
  const Index first_item = shape.items * chunk / chunks;
  const Index items = shape.items * (chunk + 1) / chunks - first_item;

  const Input source = job.product.source.group(group, shape.source_channels());
  const float* first_source = source.data + first_item * source.item_stride;
  Index item_stride = source.item_stride;
  if constexpr (Element > 1) {
    item_stride = 2 * source.channels * shape.window.sources();
    float* const mixed = thread_scratch(items * item_stride);
    for (Index i = 0; i < items; ++i) {
      pack_pixels<Element, false>(source, first_item + i, 0, shape.window.sources(),
                                  mixed + i * item_stride);
    }
    first_source = mixed;
  }

  const Output output = job.product.target.group(group, shape.target_channels());
  const bool is_contiguous = has_contiguous_channels(output);

  // Shares are equal runs of the rows of all panels.
  const Index all_rows = job.panels.count() * items * shape.window.targets();
  const Index begin = all_rows * share / job.shares, end = all_rows * (share + 1) / job.shares;
  Index next_row = 0;
  alignas(64) float sums[kTileRows * kTileFloats];
  for (Index panel = 0; panel < job.panels.count(); ++panel) {
    const Index width = job.panels.width(panel);
    const Range channels = channels_of<Element>(job.panels, panel, shape.target_channels());
    Tile tile{{},   job.packed + group * job.panels.size() + job.panels.start(panel), {}, {}, sums,
              false};
    for (const PixelClass* c = job.classes; c != job.classes + job.class_count; ++c) {
      const Index first_row = greater(begin - next_row, 0);
      Index left = lesser(end - next_row, items * c->targets) - first_row;
      next_row += items * c->targets;
      tile.first = job.terms + c->first_term;
      tile.last = tile.first + c->terms;
      const Target* const targets = job.targets + c->first_target;
      Index item = quotient(first_row, c->targets), target = first_row - item * c->targets;
      for (; left > 0; left -= kTileRows) {
        Index row_items[kTileRows], row_pixels[kTileRows];
        for (int r = 0; r < kTileRows; ++r) {
          tile.rows[r] = first_source + item * item_stride + targets[target].offset;
          row_items[r] = first_item + item;
          row_pixels[r] = targets[target].pixel;
          if (r + 1 < left && ++target == c->targets) target = 0, ++item;
        }
        const int rows = lesser(left, kTileRows);
        // The results' memory arrives while they are being worked out.
        for (int r = 0; r < rows; ++r) prefetch(output, row_items[r], row_pixels[r], channels);
        rows <= kShortTileRows ? multiply<Element, kShortTileRows>(tile, width)
                               : multiply<Element, kTileRows>(tile, width);
        const auto finish = [&](const Output& to) {
          each_pack<kLanes>(channels.count, [&]<int L>(Index channel) {
            for (int r = 0; r < rows; ++r) {
              const Index c = channels.first + channel;
              to.store(row_items[r], row_pixels[r], c,
                       job.product.affine.apply(load_sums<Element, L>(sums + r * width, channel),
                                                group, to.tensor.channels, c));
            }
          });
        };
        is_contiguous ? finish(known_contiguous(output)) : finish(output);
      }
    }
  }
}

// Copies an item into the middle of an image whose border is already zero.
template <int Element>
CAFFE_INLINE void pack_padded(const WeightGradientJob& job, Input from, Index item, float* to) {
  const auto& [planes, rows, columns] = job.product.shape.window.axes.items;
  if (job.padded.sources() == job.product.shape.window.sources()) {
    return pack_pixels<Element, true>(from, item, 0, job.padded.sources(), to);
  }
  for (Index z = 0; z < planes.input; ++z) {
    for (Index y = 0; y < rows.input; ++y) {
      const Index row = (z + planes.pad) * job.padded.source_size(1) + y + rows.pad;
      const Index pixel = row * job.padded.source_size(2) + columns.pad;
      pack_pixels<Element, true>(from, item, (z * rows.input + y) * columns.input, columns.input,
                                 to + pixel * from.channels * kGrowth<Element>);
    }
  }
}

// Copies some items' output gradients into a panel as left-hand factors, and adds them to `bias`.
template <int Element>
CAFFE_INLINE void pack_gradients(Input from, Index first_item, Index items, Index pixels,
                                 Range channels, Index width, float* to, float* bias) {
  each_pack<kLanes>(channels.count, [&]<int L>(Index c) {
    Pack<L> total = Pack<L>::load(bias + c);
    float* row = to + c * kGrowth<Element>;
    for (Index item = first_item; item < first_item + items; ++item) {
      for (Index p = 0; p < pixels; ++p, row += width) {
        const Pack<L> values = from.load<L>(item, p, channels.first + c);
        total = total + values;
        Element == 1 ? values.store(row) : store_mixed(mix_left(values), row);
      }
    }
    total.store(bias + c);
  });
}

template <int Element>
CAFFE_INLINE void run(const WeightGradientJob& job, Index unit) {
  constexpr Index kBlockFloats = 4096;  // of a panel, to stay in the first-level cache
  const Convolution& shape = job.product.shape;
  const PartialSums& layout = job.layout;
  const Index share = unit % job.shares, group = unit / job.shares % shape.groups;
  const Index part = unit / job.shares / shape.groups;
  const Index first_row = (layout.rows - 1) * share / job.shares;
  const Index rows = (layout.rows - 1) * (share + 1) / job.shares - first_row;
  const Index begin = shape.items * part / layout.parts,
              end = shape.items * (part + 1) / layout.parts;
  const Input input = job.product.input.group(group, shape.inputs);
  const Input gradient = job.product.output_gradient.group(group, shape.outputs);

  const Index pixels = job.padded.targets();
  const Index item_floats = job.padded.sources() * shape.inputs * kGrowth<Element>;
  const Index input_floats = round_up(job.chunk_items * item_floats, 16);
  const Index gradient_floats = job.panels.rows * job.panels.panel_floats;
  const Panels sums{round_up(rows, kTileRows), job.panels.floats, job.panels.panel_floats};
  // With one chunk, each panel is finished before the next begins, so they share their sums.
  const bool one_chunk = end - begin <= job.chunk_items;
  const Index sum_floats = one_chunk ? sums.start(1) : sums.size();
  float* const inputs = thread_scratch(input_floats + gradient_floats + sum_floats + sums.floats);
  float* const gradients = inputs + input_floats;
  float* const totals = gradients + gradient_floats;
  float* const bias = totals + sum_floats;
  if (job.padded.sources() != shape.window.sources()) zero(inputs, input_floats);
  zero(gradients, gradient_floats);
  zero(bias, sums.floats);

  for (Index first_item = begin; first_item < end; first_item += job.chunk_items) {
    const Index items = lesser(job.chunk_items, end - first_item), terms = items * pixels;
    for (Index i = 0; i < items; ++i) {
      pack_padded<Element>(job, input, first_item + i, inputs + i * item_floats);
    }
    for (Index panel = 0; panel < sums.count(); ++panel) {
      const Index width = sums.width(panel);
      const Range channels = channels_of<Element>(sums, panel, shape.outputs);
      float* const panel_totals = totals + (one_chunk ? 0 : sums.start(panel));
      pack_gradients<Element>(gradient, first_item, items, pixels, channels, width, gradients,
                              bias + channels.first);
      const Index block = ceil_div(terms, greater(terms * width / kBlockFloats, 1));
      for (Index term = 0; term < terms; term += block) {
        Tile tile{{},
                  gradients,
                  job.terms + term,
                  job.terms + lesser(term + block, terms),
                  {},
                  first_item > begin || term > 0};
        for (Index row = 0; row < rows; row += kTileRows) {
          for (int r = 0; r < kTileRows; ++r) {
            tile.rows[r] = inputs + job.row_offsets[first_row + lesser(row + r, rows - 1)];
          }
          tile.sums = panel_totals + row * width;
          multiply<Element, kTileRows>(tile, width);
        }
      }
      if (first_item + items < end) continue;
      for (Index row = 0; row < rows; ++row) {
        float* const to =
            job.partials + layout.offset(part, group, first_row + row, channels.first);
        each_pack<kLanes>(channels.count, [&]<int L>(Index c) {
          load_sums<Element, L>(panel_totals + row * width, c).store(to + c);
        });
      }
    }
  }
  if (share > 0) return;
  __builtin_memcpy(job.partials + layout.offset(part, group, layout.rows - 1, 0), bias,
                   layout.columns * sizeof(float));
}

CAFFE_INLINE Algebra algebra_of(const WeightGradientJob& job) { return job.layout.algebra; }
CAFFE_INLINE Algebra algebra_of(const auto& job) { return job.algebra; }

template <class Job>
__attribute__((flatten)) void task(const void* description, Index begin, Index end) {
  const Job job = *static_cast<const Job*>(description);
  for (Index unit = begin; unit < end; ++unit) {
    algebra_of(job) == Algebra::kReal ? run<1>(job, unit) : run<8>(job, unit);
  }
}

}  // namespace

const Kernels CAFFE_KERNELS{kLanes, kMostVectors, task<PackWeightsJob>, task<CorrelationJob>,
                            task<WeightGradientJob>};

}  // namespace caffe::cpu
