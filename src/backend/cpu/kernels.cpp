// Built once for each instruction set, with CAFFE_KERNELS naming the result.
#include "backend/cpu/packing.hpp"
#include "caffe/detail/contiguous.hpp"

namespace caffe::cpu {
namespace {

// The terms in each of some equal runs, whose rows of a panel stay in the first-level cache.
CAFFE_INLINE Index run_length(Index terms, Index width) {
  constexpr Index kRunFloats = 4096;
  return ceil_div(terms, max(terms * width / kRunFloats, 1));
}

// Whether one offset finds a quad in all of an output's tensors, as it nearly always does in a
// plan.
CAFFE_INLINE bool is_flat(const Epilogue& to) {
  const Tensor<float>& first = to.tensor;
  bool result = first.channels % 4 == 0;
  each_tensor(to, [&](const auto& tensor) {
    result &=
        !tensor.data || (tensor.channel_stride == 1 && tensor.pixel_stride == first.pixel_stride &&
                         tensor.item_stride == first.item_stride);
  });
  return result;
}

// Calls take(k, sums) for each of a strip's results, from a row of sums in each point's plane.
template <int Element, int L, class Take>
CAFFE_INLINE void finish_strip(const float* row, Index plane, Index channel, Index count,
                               Take take) {
  Strip<L> values;
  CAFFE_UNROLL
  for (int point = 0; point < kPoints; ++point)
    values[point] = load_sums<Element, L>(row + point * plane, channel);
  Strip<L> results;
  sum_outputs(values, count, results);
  for (Index k = 0; k < count; ++k) take(k, results[k]);
}

// Rows of one pixel class, which are multiplied by one panel together.
struct Block {
  Index count;
  const float* first_source;
  Index sources[kMostBlockRows];                                                 // offsets
  Index items[kMostBlockRows], pixels[kMostBlockRows], offsets[kMostBlockRows];  // of the results
  Index widths[kMostBlockRows];  // the pixels left in the image's row, which may cut a strip short
};

CAFFE_INLINE void prefetch(const Epilogue& to, Index offset, Index count) {
  const auto fetch = [&](const float* data) {
    for (Index c = 0; data && c < count; c += 16) __builtin_prefetch(data + offset + c);
  };
  fetch(to.tensor.data), fetch(to.addend.data), fetch(to.gating_outputs.data);
}

// A run of the panel's rows stays in the first-level cache for all of a block's tiles.
template <int Element>
CAFFE_INLINE void multiply_block(const CorrelationJob& job, const Block& block,
                                 const PixelClass& pixel_class, const float* panel, Index width,
                                 Index source_plane, float* sums, auto before_last) {
  const Index points = job.winograd.points(), terms = pixel_class.terms;
  const Index run = block.count <= kTileRows ? terms : run_length(terms, width);
  const Term* const first = job.tables.terms + pixel_class.first_term;
  for (Index point = 0; point < points; ++point, sums += job.block_rows * width) {
    const float* const weights = panel + point * quotient(job.panels.rows, points) * width;
    Tile tile{block.first_source + point * source_plane, {}, weights, first, first, {}, false};
    do {
      tile.last = min(tile.first + run, first + terms);
      const float* const next_run = terms ? tile.panel + (tile.last[-1].row + 1) * width : panel;
      for (Index row = 0; row < block.count; row += kTileRows) {
        const Index rows = min(block.count - row, kTileRows);
        for (Index r = row; tile.last == first + terms && r < row + rows; ++r)
          before_last(r, point);
        tile.rows = block.sources + row;
        tile.sums = sums + row * width;
        tile.ahead = next_run + row / kTileRows % kMostVectors * run * 16;
        rows <= kShortTileRows ? multiply<Element, kShortTileRows>(tile, width)
                               : multiply<Element, kTileRows>(tile, width);
      }
      tile.first = tile.last, tile.accumulate = true;
    } while (tile.last != first + terms);
  }
}

// Out of line, so that it has the registers to itself: narrow layers spend most of their time here.
template <int Element, bool Flat, bool UsesWinograd>
__attribute__((noinline, flatten)) void store_block(const CorrelationJob& job, const Block& block,
                                                    const float* sums, Index width, Index group,
                                                    Range channels, const Epilogue& output) {
  Epilogue to = output;
  if constexpr (Flat)
    each_tensor(to,
                [](auto& tensor) { tensor.channel_stride = 1, tensor.channels = Index(1) << 62; });
  const Index plane = job.block_rows * width, strip_width = job.winograd.width();
  for (Index first = 0; first < block.count; first += kTileRows) {
    const Index last = min(first + kTileRows, block.count);
    each_pack<kLanes>(channels.count, [&]<int L>(Index channel) {
      const Index c = channels.first + channel;
      const ChannelAffine& affine = job.product.affine;
      const auto [scale, bias] = affine.at<L>(group, output.tensor.channels, c).items;
      for (Index r = first; r < last; ++r) {
        const Index offset = block.offsets[r] + channel, count = block.widths[r];
        const auto store = [&](Index k, Pack<L> total) {
          total = total * scale + bias;
          if constexpr (Element == 1) total = affine.leak(total, group, output.tensor.channels, c);
          if (UsesWinograd && k >= count) return;
          Flat ? to.store(0, 0, offset + k * to.tensor.pixel_stride, total)
               : to.store(block.items[r], block.pixels[r] + k, c, total);
        };
        UsesWinograd
            ? finish_strip<Element, L>(sums + r * width, plane, channel, strip_width, store)
            : store(0, load_sums<Element, L>(sums + r * width, channel));
      }
    });
  }
}

template <int Element>
CAFFE_INLINE void run(const CorrelationJob& job, Index unit) {
  const Convolution& shape = job.product.shape;
  const Winograd& winograd = job.winograd;
  const Window window = winograd.applied_to(shape.window);
  const Index chunks = ceil_div(shape.items, job.chunk_items);
  const Index share = unit % job.shares, group = unit / job.shares % shape.groups;
  const Index piece = unit / job.shares / shape.groups, chunk = piece / job.tables.band_count;
  const Band& band = job.tables.bands[piece % job.tables.band_count];
  const Index first_item = shape.items * chunk / chunks;
  const Index items = shape.items * (chunk + 1) / chunks - first_item;

  const Input source = job.product.source.group(group, shape.source_channels());
  const Index row_sources = window.source_size(2), sources = band.source_rows * row_sources;
  const bool packs = Element > 1 || winograd.used();
  PackedPixels packed(winograd, packed_floats(job.algebra, winograd, source.channels),
                      packs ? items * sources : 0);
  const Index sum_floats = winograd.points() * job.block_rows * job.panels.panel_floats;
  float* const sums = thread_scratch(sum_floats + packed.floats());
  packed.data = sums + sum_floats;
  zero(packed.line(), packed.line_floats());
  for (Index i = 0; packs && i < items; ++i) {
    packed.pack<Element, false>(source, first_item + i,
                                band.first_source_row * shape.window.source_size(2),
                                band.source_rows * shape.window.source_size(2), i * sources);
  }
  Block block;
  block.first_source = packs ? packed.data : source.data + first_item * source.item_stride;
  const Index skipped = packs ? band.first_source_row * row_sources * packed.pixel_floats : 0;
  const Index item_stride = packs ? sources * packed.pixel_floats : source.item_stride;

  const Epilogue output = job.product.target.group(group, shape.target_channels());
  const bool flat = is_flat(output);
  const auto store =
      winograd.used()
          ? (flat ? store_block<Element, true, true> : store_block<Element, false, true>)
          : (flat ? store_block<Element, true, false> : store_block<Element, false, false>);

  // Shares are equal runs of the rows of all panels.
  const Index all_rows = job.panels.count() * items * band.targets;
  const Index begin = all_rows * share / job.shares, end = all_rows * (share + 1) / job.shares;
  Index next_row = 0;
  const PixelClass* const classes = job.tables.classes + band.first_class;
  for (Index panel = 0; panel < job.panels.count(); ++panel) {
    const Index width = job.panels.width(panel);
    const Range channels = channels_of<Element>(job.panels, panel, shape.target_channels());
    const float* const weights = job.packed + group * job.panels.size() + job.panels.start(panel);
    for (const PixelClass* c = classes; c != classes + band.classes; ++c) {
      const Index first_row = max(begin - next_row, 0);
      Index left = min(end - next_row, items * c->targets) - first_row;
      next_row += items * c->targets;
      const Target* const targets = job.tables.targets + c->first_target;
      Index item = quotient(first_row, c->targets), target = first_row - item * c->targets;
      for (; left > 0; left -= block.count) {
        block.count = min(left, job.block_rows);
        for (Index r = 0; r < round_up(block.count, kTileRows); ++r) {
          block.sources[r] = item * item_stride + targets[target].offset - skipped;
          block.items[r] = first_item + item;
          block.pixels[r] = targets[target].pixel;
          block.offsets[r] = output.tensor.offset(block.items[r], block.pixels[r], channels.first);
          block.widths[r] =
              winograd.used() ? winograd.targets - modulo(block.pixels[r], winograd.targets) : 1;
          if (r + 1 < left && ++target == c->targets) target = 0, ++item;
        }
        // The results' memory arrives while they are being worked out.
        multiply_block<Element>(
            job, block, *c, weights, width, packed.plane, sums, [&](Index r, Index point) {
              if (flat && point < winograd.width())
                prefetch(output, block.offsets[r] + point * output.tensor.pixel_stride,
                         channels.count);
            });
        store(job, block, sums, width, group, channels, output);
      }
    }
  }
}

// Writes a share's rows of one panel into the partial sums.
template <int Element>
CAFFE_INLINE void store_partials(const WeightGradientJob& job, const float* totals, Index plane,
                                 Index width, Range rows, Index channels, float* to) {
  const PartialSums& layout = job.layout;
  for (Index row = rows.first; row < rows.first + rows.count; ++row, totals += width) {
    const Index first =
        row + quotient(row, layout.inputs) * (job.winograd.taps - 1) * layout.inputs;
    each_pack<kLanes>(channels, [&]<int L>(Index c) {
      const auto store = [&](Index tap, Pack<L> sums) {
        sums.store(to + (first + tap * layout.inputs) * layout.columns + c);
      };
      job.winograd.used() ? finish_strip<Element, L>(totals, plane, c, job.winograd.taps, store)
                          : store(0, load_sums<Element, L>(totals, c));
    });
  }
}

template <int Element>
CAFFE_INLINE void run(const WeightGradientJob& job, Index unit) {
  const Convolution& shape = job.product.shape;
  const PartialSums& layout = job.layout;
  const Index share = unit % job.shares, group = unit / job.shares % shape.groups;
  const Index part = unit / job.shares / shape.groups;
  const Index all_rows = job.padded.taps() * layout.inputs,
              first_row = all_rows * share / job.shares;
  const Index rows = all_rows * (share + 1) / job.shares - first_row;
  const Index begin = shape.items * part / layout.parts,
              end = shape.items * (part + 1) / layout.parts;
  const Input input = job.product.input.group(group, shape.inputs);
  const Input gradient = job.product.output_gradient.group(group, shape.outputs);

  const Index points = job.winograd.points(), pixels = job.padded.targets();
  PackedPixels inputs(job.winograd, packed_floats(layout.algebra, job.winograd, shape.inputs),
                      job.chunk_items * job.padded.sources());
  const Index gradient_floats = points * spaced_floats(job.panels.rows * job.panels.panel_floats);
  const Index plane_rows = round_up(rows, kTileRows) + 1;  // odd, as for spaced_floats
  const Panels sums{points * plane_rows, job.panels.floats, job.panels.panel_floats};
  // With one chunk, each panel is finished before the next begins, so they share their sums.
  const bool one_chunk = end - begin <= job.chunk_items;
  const Index sum_floats = one_chunk ? sums.start(1) : sums.size();
  inputs.data = thread_scratch(inputs.floats() + gradient_floats + sum_floats + sums.floats);
  float* const gradients = inputs.data + inputs.floats();
  float* const totals = gradients + gradient_floats;
  float* const bias = totals + sum_floats;
  if (job.winograd.used() || job.padded.sources() != shape.window.sources())
    zero(inputs.data, inputs.floats());
  zero(gradients, gradient_floats);
  zero(bias, sums.floats);

  for (Index first_item = begin; first_item < end; first_item += job.chunk_items) {
    const Index items = min(job.chunk_items, end - first_item), terms = items * pixels;
    for (Index i = 0; i < items; ++i) {
      pack_padded<Element>(job, input, first_item + i, inputs, i * job.padded.sources());
    }
    for (Index panel = 0; panel < sums.count(); ++panel) {
      const Index width = sums.width(panel);
      const Range channels = channels_of<Element>(sums, panel, shape.outputs);
      float* const panel_totals = totals + (one_chunk ? 0 : sums.start(panel));
      pack_gradients<Element>(job, gradient, {first_item, items, 1}, channels, width, gradients,
                              bias + channels.first);
      const Index run = run_length(terms, width);
      for (Index point = 0; point < points; ++point) {
        const float* const columns = gradients + point * spaced_floats(job.panels.rows * width);
        Tile tile{inputs.data + point * inputs.plane, {}, columns, {}, {}, {}, false};
        for (Index term = 0; term < terms; term += run) {
          tile.first = job.terms + term, tile.last = job.terms + min(term + run, terms);
          tile.accumulate = first_item > begin || term > 0;
          for (Index row = 0; row < rows; row += kTileRows) {
            tile.rows = job.row_offsets + first_row + row;
            tile.sums = panel_totals + (point * plane_rows + row) * width;
            tile.ahead = tile.sums + kTileRows * width;
            multiply<Element, kTileRows>(tile, width);
          }
        }
      }
      if (first_item + items < end) continue;
      store_partials<Element>(job, panel_totals, plane_rows * width, width, {first_row, rows, 1},
                              channels.count,
                              job.partials + layout.offset(part, group, 0, channels.first));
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
