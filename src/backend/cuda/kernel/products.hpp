// A convolution's products as matrices whose entries are found by index arithmetic. This is plain
// C++, so the tests check it on the CPU; multiply.cuh and plain.cuh do the sums.
//
// A product is C(row, column) = sum over terms of b(term, column) * a(row, term). In the
// quaternion algebra each entry is a quaternion. In the real one, a quad holds up to four
// consecutive terms (`depth` of them), and a column is one real.
#pragma once

#include "caffe/kernel/convolution.hpp"
#include "caffe/kernel/loops.hpp"

namespace caffe::cuda {

// The tensor core truncates its operands to TF32. Scaling them first by this, which is 0.36 to
// 0.72 of a unit in the last place, makes that unbiased and leaves exact values exact. Unlike
// true rounding it commutes with mixing, so it is paid once for each operand.
inline constexpr float kTf32Rounding = 1.00035f;

// Weights as quads, in the order in which a warp reads them.
struct PackedWeights {
  Algebra algebra;
  Index channels;  // quads in a source pixel
  Index terms, columns;

  CAFFE_INLINE Role role_of(int) const { return Role::kFixed; }

  static CAFFE_INLINE PackedWeights of(const Convolution& shape, Algebra algebra) {
    const Index channels = ceil_div(shape.source_channels(), 4);
    return {algebra, channels, shape.window.taps() * channels,
            shape.target_channels() / (algebra == Algebra::kReal ? 1 : 4)};
  }

  CAFFE_INLINE Index offset(Index group, Index term, Index column) const {
    return 4 * (((group * ceil_div(terms, 4) + (term >> 2)) * columns + column) * 4 + (term & 3));
  }

  // With room for the widest tile to read past the last column.
  CAFFE_INLINE Index count(Index groups) const { return offset(groups, 0, 128); }
};

struct PackWeights {
  CAFFE_KERNEL;
  Convolution shape;
  PackedWeights layout;
  const float* weights;
  float scale;
  float* packed;

  // Neighbouring calls read neighbouring taps.
  CAFFE_INLINE void operator()(Index group, Index pair, Index tap) const {
    const bool by_column = shape.window.transposed;
    const Index column = by_column ? modulo(pair, layout.columns) : quotient(pair, layout.channels);
    const Index channel =
        by_column ? quotient(pair, layout.columns) : modulo(pair, layout.channels);
    Quad quad{};
    if (layout.algebra == Algebra::kQuaternion) {
      quad = shape.quaternion_weight(weights, group, column, channel, tap);
    } else {
      CAFFE_UNROLL
      for (int i = 0; i < 4; ++i) {
        if (4 * channel + i >= shape.source_channels()) continue;
        quad.lanes[i] = shape.real_weight(weights, group, column, 4 * channel + i, tap);
      }
    }
    (quad * scale).store(packed + layout.offset(group, tap * layout.channels + channel, column));
  }
};

// Rows are target pixels, and terms are taps and source channels.
struct CorrelationProduct {
  Correlation product;  // with packed weights
  PackedWeights layout;
  // If more than 1, the rows of a tile are the same pixel of this many items. They then share
  // their taps, and the tile skips those that would only meet padding.
  Index interleave;

  CAFFE_INLINE Role role_of(int field) const { return field == 0 ? Role::kSize : Role::kFixed; }

  // The packed weights are already scaled for rounding, and may be read past their last column.
  static constexpr bool kPacked = true;

  struct Row {
    Index item, pixel;
    const float* source;
    Window::Part origin;
  };
  struct Term {
    Index channel, offset, weight_offset;
    Window::Part shift;
  };
  struct Terms {
    Index begin, end;
    Array<Range, kSpatialAxes> taps;
  };

  CAFFE_INLINE const Convolution& shape() const { return product.shape; }
  CAFFE_INLINE const Window& window() const { return product.shape.window; }
  CAFFE_INLINE Index groups() const { return shape().groups; }
  CAFFE_INLINE Index parts() const { return 1; }
  CAFFE_INLINE Index rows() const {
    return round_up(shape().items, interleave) * window().targets();
  }
  CAFFE_INLINE Index columns() const { return layout.columns; }
  CAFFE_INLINE int depth() const { return min(shape().source_channels(), 4); }

  CAFFE_INLINE Input source(Index group) const {
    return product.source.group(group, shape().source_channels());
  }

  CAFFE_INLINE Row row(Index group, Index index) const {
    const Index site = quotient(index, interleave), pixel = modulo(site, window().targets());
    const Index item = quotient(site, window().targets()) * interleave + modulo(index, interleave);
    const Window::Part origin = window().origin(window().target_at(pixel));
    const Index offset = product.source.offset(min(item, shape().items - 1), origin.pixel, 0);
    return {item, pixel, source(group).data + offset, origin};
  }

  CAFFE_INLINE const float* column(Index group, Index index) const {
    return product.weights + layout.offset(group, 0, index);
  }

  CAFFE_INLINE Terms terms(Index first_row, Index /*part*/) const {
    const Coordinates at = window().target_at(row(0, first_row).pixel);
    Terms result{0, layout.channels, {}};
    each_axis([&](int a) {
      const Axis& axis = window().axes[a];
      result.taps[a] = interleave > 1 && axis.kernel > 1 ? axis.taps_of(at[a], window().transposed)
                                                         : Range{0, axis.kernel, 1};
      result.end *= result.taps[a].count;
    });
    return result;
  }

  CAFFE_INLINE Term term(const Terms& terms, Index index) const {
    const Index channel = modulo(index, layout.channels);
    Index rest = quotient(index, layout.channels);
    Coordinates tap{};
    each_axis([&](int from_last) {
      const int a = kSpatialAxes - 1 - from_last;
      if (window().axes[a].kernel == 1) return;
      const Range& taps = terms.taps[a];
      const Index carry = is_outermost(a) ? 0 : divide(rest, taps.count);
      tap[a] = taps.first + (rest - carry * taps.count) * taps.step;
      rest = carry;
    });
    const Window::Part shift = window().shift(tap);
    return {4 * channel, product.source.offset(0, shift.pixel, 4 * channel),
            layout.offset(0, window().tap_index(tap) * layout.channels + channel, 0), shift};
  }

  CAFFE_INLINE Quad a(const Row& row, const Term& term) const {
    if (!taps_are_exact() && !window().connects(row.origin, term.shift)) return Quad{};
    Input from = source(0);
    from.data = row.source;
    return from.load_at<4>(term.offset, term.channel);
  }

  CAFFE_INLINE Quad b(const float* column, const Term& term) const {
    return Quad::load(column + term.weight_offset);
  }

  // `channel` counts reals in both algebras.
  CAFFE_INLINE void store(Index group, Index /*part*/, Index index, Index channel, Quad sum) const {
    const Row target = row(group, index);
    if (target.item >= shape().items || channel >= shape().target_channels()) return;
    product.finish(group, target.item, target.pixel, channel, sum);
  }

 private:
  CAFFE_INLINE bool is_outermost(int axis) const {
    return axis == 0 || window().axes[0].kernel * (axis == 2 ? window().axes[1].kernel : 1) == 1;
  }

  CAFFE_INLINE bool taps_are_exact() const {
    bool exact = interleave > 1;
    each_axis([&](int a) {
      const Axis& axis = window().axes[a];
      exact &= axis.kernel > 1 ? axis.dilation == 1 : axis.stride == 1 && axis.pad == 0;
    });
    return exact;
  }

  // A tile's tap count is not a constant, and integer division by a variable is slow on a GPU.
  CAFFE_INLINE Index divide(Index tap, Index count) const {
    if (interleave == 1 || window().taps() > 1 << 16) return quotient(tap, count);
    return Index((float(tap) + 0.5f) * (1.f / float(count)));
  }
};

// Rows are taps and input channels, then the bias. Terms are the output pixels of all items.
struct WeightGradientProduct {
  WeightGradient product;
  PartialSums layout;
  float* partials;

  static constexpr bool kPacked = false;

  struct Row {
    bool is_bias;
    const float* input;
    Window::Part shift;
  };
  struct Term {
    Index input_offset, gradient_offset;
    Window::Part origin;
  };
  struct Terms {
    Index begin, end;
  };

  CAFFE_INLINE const Convolution& shape() const { return product.shape; }
  CAFFE_INLINE const Window& window() const { return product.shape.window; }
  CAFFE_INLINE int width() const { return layout.algebra == Algebra::kReal ? 1 : 4; }
  CAFFE_INLINE Index groups() const { return shape().groups; }
  CAFFE_INLINE Index parts() const { return layout.parts; }
  CAFFE_INLINE Index rows() const { return layout.rows; }
  CAFFE_INLINE Index columns() const { return shape().outputs / width(); }
  CAFFE_INLINE int depth() const { return 1; }

  CAFFE_INLINE Row row(Index group, Index index) const {
    const Index weight = min(index, layout.rows - 2);
    const Window::Part shift = window().shift(window().tap_at(quotient(weight, layout.inputs)));
    const Index channel = group * shape().inputs + modulo(weight, layout.inputs) * width();
    return {index > weight, product.input.data + product.input.offset(0, shift.pixel, channel),
            shift};
  }

  CAFFE_INLINE const float* column(Index group, Index index) const {
    const Input& gradient = product.output_gradient;
    return gradient.data + gradient.offset(0, 0, group * shape().outputs + index * width());
  }

  CAFFE_INLINE Terms terms(Index /*first_row*/, Index part) const {
    const Index count = shape().items * window().targets();
    const Index each = round_up(ceil_div(count, layout.parts), 8);
    return {part * each, min((part + 1) * each, count)};
  }

  CAFFE_INLINE Term term(const Terms&, Index index) const {
    const Index item = quotient(index, window().targets()),
                pixel = index - item * window().targets();
    const Window::Part origin = window().origin(window().target_at(pixel));
    return {product.input.offset(item, origin.pixel, 0),
            product.output_gradient.offset(item, pixel, 0), origin};
  }

  CAFFE_INLINE Quad a(const Row& row, const Term& term) const {
    const Quad x = window().connects(term.origin, row.shift)
                       ? load(product.input, row.input + term.input_offset)
                       : Quad{};
    return row.is_bias ? Quad::repeat(1, 0, 0, 0) : conjugate(x);
  }

  CAFFE_INLINE Quad b(const float* column, const Term& term) const {
    return load(product.output_gradient, column + term.gradient_offset);
  }

  CAFFE_INLINE void store(Index group, Index part, Index row, Index channel, Quad sum) const {
    if (channel < layout.columns) sum.store(partials + layout.offset(part, group, row, channel));
  }

 private:
  CAFFE_INLINE Quad load(Input from, const float* at) const {
    from.data = at;
    return width() == 1 ? Quad::repeat(*at, 0, 0, 0) : from.load_at<4>(0, 0);
  }
};

// The part of a product that one block works out.
struct BlockPlace {
  Index first_column, first_row, part, group;

  template <class Product>
  static CAFFE_INLINE BlockPlace of(const Product& product, unsigned block, int rows, int columns) {
    const auto next_digit = [&](Index base) {
      const Index digit = block % unsigned(base);
      block /= unsigned(base);
      return digit;
    };
    return {next_digit(ceil_div(product.columns(), columns)) * columns,
            next_digit(ceil_div(product.rows(), rows)) * rows, next_digit(product.parts()),
            next_digit(product.groups())};
  }

  template <class Product>
  static CAFFE_INLINE Index count(const Product& product, int rows, int columns) {
    return product.groups() * product.parts() * ceil_div(product.rows(), rows) *
           ceil_div(product.columns(), columns);
  }
};

// How a block's eight warps share a product.
struct Tiling {
  int row_tiles, column_tiles;  // for one warp, of 16 rows and of 16 reals or 8 quaternions
  int row_warps;                // the warps that remain split the terms

  CAFFE_INLINE constexpr int slices() const { return 8 / row_warps; }
  CAFFE_INLINE constexpr int block_rows() const { return 16 * row_tiles * row_warps; }
  CAFFE_INLINE constexpr int block_columns(Algebra algebra) const {
    return column_tiles * (algebra == Algebra::kReal ? 16 : 8);
  }
  // The quads of results that each thread holds.
  CAFFE_INLINE constexpr int owned(Algebra algebra) const {
    return row_tiles * column_tiles * (algebra == Algebra::kReal ? 2 : 4);
  }
  CAFFE_INLINE constexpr Index shared_bytes(Algebra algebra) const {
    return slices() == 1 ? 0 : kGpuBlockThreads * owned(algebra) * sizeof(Quad);
  }
};

template <class Product>
struct TensorCoreJob {
  static constexpr const char* kSource = "backend/cuda/kernel/multiply.cuh";
  Product product;
};

// A block's tile in plain.cuh. Each thread has one of its quads in some of its rows.
struct PlainTile {
  int rows, quads;

  static constexpr int kDepth = 8;  // quads of terms in shared memory
  CAFFE_INLINE constexpr int columns(Algebra algebra) const {
    return algebra == Algebra::kReal ? 4 * quads : quads;
  }
  CAFFE_INLINE constexpr Index shared_bytes(Algebra algebra) const {
    return kDepth * (rows + columns(algebra) + 2) * sizeof(Quad);
  }
};

template <class Product>
struct PlainJob {
  static constexpr const char* kSource = "backend/cuda/kernel/plain.cuh";
  Product product;
};

}  // namespace caffe::cuda
