// Built once for each instruction set, with CAFFE_REAL_KERNELS naming the result.
#include "backend/cpu/finish.hpp"
#include "backend/cpu/packing.hpp"

namespace caffe::cpu {
namespace {

// The weights that a chunk's tiles all pass before the next ones, which stay in the second-level
// cache beside the sources.
constexpr Index kBlockFloats = 16 << 10;

struct RowTile {
  const float* rows[kTileRows];
  Index offsets[kTileRows];  // of the results
  const Run *first, *last;
  Index step;
  // Each term fetches a little more of the weights that come next.
  const char* ahead;
  Index ahead_step;
};

template <int Rows, int Vectors, bool Finishes>
__attribute__((noinline, flatten)) void multiply_rows(RowTile& tile, const float* panel,
                                                      const PlainEpilogue& end, Index channel) {
  constexpr int kWidth = Vectors * kLanes;
  Vector sums[Rows][Vectors] = {};
  const float* rows[Rows];
  each_of<Rows>([&](int r) { rows[r] = tile.rows[r]; });
  const char* ahead = tile.ahead;
  const Index step = tile.step, ahead_step = tile.ahead_step;
  for (const Run* run = tile.first; run != tile.last; ++run) {
    const float *columns = panel + run->row * kWidth, *const last = columns + run->count * kWidth;
    Index offset = run->offset;
    do {
      __builtin_prefetch(ahead, 0, 2);
      accumulate<1>(sums, rows, offset, columns);
      offset += step, ahead += ahead_step, columns += kWidth;
    } while (columns != last);
  }
  tile.ahead = ahead;
  const auto offset = [&](int r) { return tile.offsets[r]; };
  each_of<Vectors>([&](auto v) {
    Array<Vector, Rows> column;
    each_of<Rows>([&](int r) { column[r] = sums[r][v]; });
    if constexpr (!Finishes) {
      float* const to = end.to + v * kLanes;
      each_of<Rows>([&](int r) { column[r].store(to + offset(r)); });
    } else if constexpr (v + 1 < Vectors) {
      finish<true>(end, column, offset, channel + v * kLanes);
    } else {
      finish_any(end, column, offset, channel + v * kLanes);
    }
  });
}

// The tile's last row is repeated to fill it.
template <bool Finishes, int Vectors = kMostVectors>
CAFFE_INLINE void multiply_rows(RowTile& tile, Index rows, Index width, const float* panel,
                                const PlainEpilogue& end, Index channel) {
  if constexpr (Vectors > 1) {
    if (width < Vectors * kLanes)
      return multiply_rows<Finishes, Vectors - 1>(tile, rows, width, panel, end, channel);
  }
  if (rows > 5) return multiply_rows<6, Vectors, Finishes>(tile, panel, end, channel);
  if (rows > 4) return multiply_rows<5, Vectors, Finishes>(tile, panel, end, channel);
  if (rows > 1) return multiply_rows<4, Vectors, Finishes>(tile, panel, end, channel);
  multiply_rows<1, Vectors, Finishes>(tile, panel, end, channel);
}

// Calls visit(rows) for tiles of nearly equal height, since a short one leaves the multipliers
// idle.
template <class Visit>
CAFFE_INLINE void each_tile(Index rows, Visit visit) {
  const Index tiles = ceil_div(rows, kTileRows), height = ceil_div(rows, tiles);
  const Index tall = rows - tiles * (height - 1);
  for (Index i = 0; i < tiles; ++i) visit(height - (i >= tall));
}

CAFFE_INLINE Range part_of(Index count, Index part, Index parts) {
  const Index first = count * part / parts;
  return {first, count * (part + 1) / parts - first, 1};
}

CAFFE_INLINE void prefetch_results(const RowTile& tile, const PlainEpilogue& end, Index channel,
                                   Index width) {
  for (const float* data : {static_cast<const float*>(end.to), end.addend, end.gating}) {
    for (Index c = channel; data && c < channel + width; c += 16)
      each_of<kTileRows>([&](int r) { __builtin_prefetch(data + tile.offsets[r] + c); });
  }
}

CAFFE_INLINE void run(const DirectJob& job, Index unit) {
  constexpr Index kLeastTermsToPrefetch = 16;
  const auto [all_items, groups, chunks, bands, shares] = job.division;
  const Index group = unit / shares % groups, piece = unit / shares / groups;
  const Range items = part_of(all_items, piece / bands, chunks);
  const Range panels = part_of(job.panels.count(), unit % shares, shares);
  const Band& band = job.bands[piece % bands];
  const Input source = job.source.group(group, job.source.channels);
  const PlainEpilogue end = job.target.group(group);
  const float* const weights = job.packed + group * job.panels.size();
  const Index block = max(kBlockFloats / job.panels.start(1), 1);
  const Index last_panel = panels.first + panels.count;

  RowTile tile;
  tile.step = source.channel_stride;
  tile.ahead_step =
      ceil_div(4 * job.panels.panel_floats, ceil_div(items.count * band.targets, kTileRows));
  for (Index first = panels.first; first < last_panel; first += block) {
    const Index last = min(first + block, last_panel);
    tile.ahead = reinterpret_cast<const char*>(
        weights + job.panels.start(last < last_panel ? last : panels.first));
    if (panels.count <= block) tile.ahead_step = 0;
    for (const PixelClass* c = job.classes + band.first_class;
         c != job.classes + band.first_class + band.classes; ++c) {
      tile.first = job.runs + c->first_term, tile.last = tile.first + c->terms;
      const Target *const targets = job.targets + c->first_target, *target = targets;
      const float* item = source.data + items.first * source.item_stride;
      Index results = items.first * end.item_stride;
      each_tile(items.count * c->targets, [&](Index rows) {
        each_of<kTileRows>([&](int r) {
          if (r > 0 && r >= rows) {
            tile.rows[r] = tile.rows[r - 1], tile.offsets[r] = tile.offsets[r - 1];
            return;
          }
          tile.rows[r] = item + target->offset;
          tile.offsets[r] = results + target->pixel * end.pixel_stride;
          if (++target == targets + c->targets)
            target = targets, item += source.item_stride, results += end.item_stride;
        });
        for (Index panel = first; panel < last; ++panel) {
          const Index width = job.panels.width(panel), channel = panel * job.panels.panel_floats;
          if (job.panels.rows >= kLeastTermsToPrefetch) prefetch_results(tile, end, channel, width);
          multiply_rows<true>(tile, rows, width, weights + job.panels.start(panel), end, channel);
        }
      });
    }
  }
}

struct Square {
  Index item, y, x;
};

template <int Side>
CAFFE_INLINE void transform_inputs(const SquaresJob& job, Square square, const float* zeros,
                                   float* to, Index plane) {
  constexpr int kSide = Side + 2;
  const float* pixels[kSide][kSide];
  for (int i = 0; i < kSide; ++i) {
    for (int j = 0; j < kSide; ++j) {
      const Index y = square.y + i - job.rows.pad, x = square.x + j - job.columns.pad;
      const bool is_inside = y >= 0 && y < job.rows.input && x >= 0 && x < job.columns.input;
      pixels[i][j] =
          is_inside ? job.source.data + job.source.offset(square.item, y * job.columns.input + x, 0)
                    : zeros;
    }
  }
  each_whole_pack<kLanes>(job.source.channels, [&](Index c) {
    along_both_axes<kSide, kSide, kLanes>(
        [&](int i, int j) { return Vector::load(pixels[i][j] + c); },
        [](const auto& line) { return inputs_at_points<Side, kLanes>(line); },
        [&](int i, const Points<Side, kLanes>& values) {
          each_of<kSide>([&](int j) { values[j].store(to + (j * kSide + i) * plane + c); });
        });
  });
}

template <int Side>
CAFFE_INLINE void finish_square(const SquaresJob& job, Square square, const float* sums,
                                Index plane, Index channel) {
  constexpr int kSide = Side + 2;
  const PlainEpilogue& end = job.target;
  const Index width = job.columns.output - square.x;
  along_both_axes<kSide, Side, kLanes>(
      [&](int i, int j) { return Vector::load(sums + (j * kSide + i) * plane); },
      [](const auto& line) { return outputs_from_points<Side, kLanes>(line); },
      [&](int i, const Array<Vector, Side>& values) {
        if (square.y + i >= job.rows.output) return;
        const Index first = square.item * end.item_stride +
                            ((square.y + i) * job.columns.output + square.x) * end.pixel_stride;
        finish_any(
            end, values, [&](int j) { return first + (j < width ? j : 0) * end.pixel_stride; },
            channel);
      });
}

template <int Side>
CAFFE_INLINE void run_squares(const SquaresJob& job, Index unit) {
  constexpr int kSquarePoints = (Side + 2) * (Side + 2);
  const Index down = ceil_div(job.rows.output, Side), across = ceil_div(job.columns.output, Side);
  const Range own = part_of(job.items * down * across, unit / job.shares, job.chunks);
  const Range panels = part_of(job.panels.count(), unit % job.shares, job.shares);
  const Index channels = job.source.channels, row_floats = spaced_floats(channels);
  const Index input_plane = spaced_floats(own.count * row_floats);
  const Index sum_plane = spaced_floats(own.count * job.panels.panel_floats);
  float* const zeros = thread_scratch(row_floats + kSquarePoints * (input_plane + sum_plane));
  float *const inputs = zeros + row_floats, *const sums = inputs + kSquarePoints * input_plane;
  zero(zeros, channels);

  Square squares[SquaresJob::kMostSquares];
  for (Index i = 0; i < own.count; ++i) {
    const Index row = (own.first + i) / across;
    squares[i] = {row / down, row % down * Side, (own.first + i) % across * Side};
    transform_inputs<Side>(job, squares[i], zeros, inputs + i * row_floats, input_plane);
  }
  const Run all{0, 0, channels};
  RowTile tile{{}, {}, &all, &all + 1, 1, nullptr, 0};
  for (Index panel = panels.first; panel < panels.first + panels.count; ++panel) {
    constexpr Index kFloatsAhead = 2048;
    const Index width = job.panels.width(panel);
    const float* weights = job.packed + job.panels.start(panel);
    tile.ahead_step = ceil_div(4 * width, ceil_div(own.count, kTileRows));
    for (int point = 0; point < kSquarePoints; ++point, weights += channels * width) {
      const PlainEpilogue end{.to = sums + point * sum_plane, .channels = width};
      tile.ahead = reinterpret_cast<const char*>(weights + max(channels * width, kFloatsAhead));
      Index first = 0;
      each_tile(own.count, [&](Index rows) {
        each_of<kTileRows>([&](int r) {
          const Index row = first + min(Index(r), rows - 1);
          tile.rows[r] = inputs + point * input_plane + row * row_floats;
          tile.offsets[r] = row * width;
        });
        multiply_rows<false>(tile, rows, width, weights, end, 0);
        first += rows;
      });
    }
    for (Index i = 0; i < own.count; ++i) {
      for (Index c = 0; c < width; c += kLanes) {
        finish_square<Side>(job, squares[i], sums + i * width + c, sum_plane,
                            panel * job.panels.panel_floats + c);
      }
    }
  }
}

CAFFE_INLINE void run(const SquaresJob& job, Index unit) {
  job.side == 2 ? run_squares<2>(job, unit) : run_squares<4>(job, unit);
}

// A source is loaded once for all the targets in the tile that it reaches.
template <int L, int Kernel, int Stride, int Width>
__attribute__((noinline, flatten)) void depthwise_row(const DepthwiseJob& job, Index unit) {
  constexpr int kSources = (Width - 1) * Stride + Kernel;
  constexpr int kBorder = DepthwiseJob::most_pad(Kernel, Stride);
  const Index item = unit / job.rows.output, y = unit % job.rows.output;
  const Index channels = job.source.channels, step = job.source.pixel_stride;
  const Range rows = job.rows.inputs_of(y), taps = job.rows.taps_of(y, false);
  const PlainEpilogue end = job.target;
  for (Index start = 0; start < job.columns.output; start += Width) {
    const Index x = min(start, job.columns.output - Width), left = x * Stride - job.columns.pad;
    const Index right = job.columns.input - left;
    const float* const corner =
        job.source.data + job.source.offset(item, rows.first * job.columns.input + left, 0);
    const Index results = item * end.item_stride + (y * job.columns.output + x) * end.pixel_stride;
    each_whole_pack<L>(channels, [&](Index c) {
      Array<Pack<L>, Width> sums{};
      const float *sources = corner + c,
                  *weights = job.weights + taps.first * Kernel * channels + c;
      for (Index row = 0; row < rows.count; ++row) {
        Array<Pack<L>, Kernel> own;
        each_of<Kernel>([&](int k) { own[k] = Pack<L>::load(weights + k * channels); });
        each_of<kSources>([&](auto j) {
          if ((j < kBorder && left + j < 0) || (j >= kSources - kBorder && j >= right)) return;
          const Pack<L> value = Pack<L>::load(sources + j * step);
          each_of<Kernel>([&](auto k) {
            constexpr int kAt = j - k;
            if constexpr (kAt >= 0 && kAt % Stride == 0 && kAt / Stride < Width)
              sums[kAt / Stride] = sums[kAt / Stride] + value * own[k];
          });
        });
        sources += job.columns.input * step, weights += Kernel * channels;
      }
      finish<true>(end, sums, [&](int i) { return results + i * end.pixel_stride; }, c);
    });
  }
}

template <int L, int Kernel, int Stride>
CAFFE_INLINE void depthwise_row(const DepthwiseJob& job, Index unit) {
  each_of<4>([&](auto i) {
    constexpr int kWidth = DepthwiseJob::kWidths.items[i];
    if (job.tile_width == kWidth) depthwise_row<L, Kernel, Stride, kWidth>(job, unit);
  });
}

template <int L>
CAFFE_INLINE void depthwise_row(const DepthwiseJob& job, Index unit) {
  const bool is_strided = job.columns.stride == 2;
  if (job.columns.kernel == 3) {
    is_strided ? depthwise_row<L, 3, 2>(job, unit) : depthwise_row<L, 3, 1>(job, unit);
  } else {
    is_strided ? depthwise_row<L, 5, 2>(job, unit) : depthwise_row<L, 5, 1>(job, unit);
  }
}

CAFFE_INLINE void run(const DepthwiseJob& job, Index unit) {
  job.source.channels >= kLanes ? depthwise_row<kLanes>(job, unit)
                                : depthwise_row<max(kLanes / 2, 4)>(job, unit);
}

// A source may count twice in a maximum, so one at the border stands in for the padding.
template <int L>
CAFFE_INLINE void max_pool_row(const MaxPoolJob& job, Index unit) {
  constexpr int kWidth = 4;
  const Index item = unit / job.rows.output, y = unit % job.rows.output;
  const Range rows = job.rows.inputs_of(y);
  const Axis& columns = job.columns;
  const PlainEpilogue& end = job.target;
  const float* const corner =
      job.source.data + job.source.offset(item, rows.first * columns.input, 0);
  for (Index first = 0; first < columns.output; first += kWidth) {
    Index sources[MaxPoolJob::kWidest][kWidth], results[kWidth];
    for (int i = 0; i < kWidth; ++i) {
      const Index x = min(first + i, columns.output - 1);
      results[i] = item * end.item_stride + (y * columns.output + x) * end.pixel_stride;
      for (Index k = 0; k < columns.kernel; ++k) {
        sources[k][i] = min(max(x * columns.stride - columns.pad + k, 0), columns.input - 1) *
                        job.source.pixel_stride;
      }
    }
    each_whole_pack<L>(job.source.channels, [&](Index c) {
      const float* row = corner + c;
      Array<Pack<L>, kWidth> best;
      each_of<kWidth>([&](int i) { best[i] = Pack<L>::load(row + sources[0][i]); });
      for (Index r = 0; r < rows.count; ++r, row += columns.input * job.source.pixel_stride) {
        for (Index k = r == 0; k < columns.kernel; ++k) {
          each_of<kWidth>([&](int i) {
            const auto value = Pack<L>::load(row + sources[k][i]).lanes;
            best[i].lanes = value > best[i].lanes ? value : best[i].lanes;
          });
        }
      }
      finish<true>(end, best, [&](int i) { return results[i]; }, c);
    });
  }
}

CAFFE_INLINE void run(const MaxPoolJob& job, Index unit) {
  job.source.channels >= kLanes ? max_pool_row<kLanes>(job, unit) : max_pool_row<4>(job, unit);
}

template <class Job>
__attribute__((flatten)) void task(const void* description, Index begin, Index end) {
  const Job job = *static_cast<const Job*>(description);
  for (Index unit = begin; unit < end; ++unit) run(job, unit);
}

}  // namespace

const RealKernels CAFFE_REAL_KERNELS{task<DirectJob>, task<SquaresJob>, task<DepthwiseJob>,
                                     task<MaxPoolJob>};

}  // namespace caffe::cpu
