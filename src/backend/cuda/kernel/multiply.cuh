// The tensor-core kernel for products of any size and layout. Each warp loads its own operands.
#pragma once

#include "backend/cuda/kernel/instructions.cuh"
#include "backend/cuda/kernel/products.hpp"

namespace caffe::cuda {

// A thread's share of a 16 x 8 by 8 x 8 product. With g = lane / 4 and t = lane % 4, it holds
// a at rows g, g + 8 and terms t, t + 4; b at column g; and c at rows g, g + 8, columns 2t, 2t + 1.
using FragmentA = Array<float, 4>;
using FragmentB = Array<float, 2>;
using FragmentC = Array<float, 4>;

CAFFE_INLINE float tf32_error(float value) {
  return value - __uint_as_float(__float_as_uint(value) & ~0x1fffu);
}

template <bool Tf32>
CAFFE_INLINE void mma(FragmentC& c, FragmentA a, FragmentB b) {
  if constexpr (Tf32) return mma_tf32(c, a, b);
  // Two more products restore what truncation took. The tensor core also truncates its sums, so the
  // running total stays outside it.
  FragmentC step{};
  mma_tf32(step, {tf32_error(a[0]), tf32_error(a[1]), tf32_error(a[2]), tf32_error(a[3])}, b);
  mma_tf32(step, a, {tf32_error(b[0]), tf32_error(b[1])});
  mma_tf32(step, a, b);
  CAFFE_UNROLL
  for (int i = 0; i < 4; ++i) c[i] += step[i];
}

// A 16-row tile of sums. kColumns is its width, and each thread supplies kLoads of them.
template <Algebra A, bool Tf32>
struct TileSums;

template <bool Tf32>
struct TileSums<Algebra::kQuaternion, Tf32> {
  static constexpr int kColumns = 8, kLoads = 1, kQuadsInRow = 2;
  Array<FragmentC, 8> products;

  static CAFFE_INLINE int column(int g, int /*load*/) { return g; }
  static CAFFE_INLINE int channel(int t, int quad) { return 8 * t + 4 * quad; }

  CAFFE_INLINE void add(const Array<Quad, 4>& a, const Array<Array<Quad, 2>, 1>& b, int /*depth*/) {
    const auto part = [](Mixed<4> q, int p) { return (p < 4 ? q.plain : q.sums).lanes[p % 4]; };
    const Mixed<4> x[] = {mix_right(a[0]), mix_right(a[1]), mix_right(a[2]), mix_right(a[3])};
    const Mixed<4> w[] = {mix_left(b[0][0]), mix_left(b[0][1])};
    CAFFE_UNROLL
    for (int p = 0; p < 8; ++p) {
      mma<Tf32>(products[p], {part(x[0], p), part(x[1], p), part(x[2], p), part(x[3], p)},
                {part(w[0], p), part(w[1], p)});
    }
  }

  CAFFE_INLINE Quad result(int half, int quad) const {
    const int i = 2 * half + quad;
    return unmix(Mixed<4>{{products[0][i], products[1][i], products[2][i], products[3][i]},
                          {products[4][i], products[5][i], products[6][i], products[7][i]}});
  }
};

// The columns of two products are interleaved so that each thread ends up with a whole quad.
template <bool Tf32>
struct TileSums<Algebra::kReal, Tf32> {
  static constexpr int kColumns = 16, kLoads = 2, kQuadsInRow = 1;
  Array<FragmentC, 2> pairs;

  static CAFFE_INLINE int column(int g, int load) { return g / 2 * 4 + 2 * load + g % 2; }
  static CAFFE_INLINE int channel(int t, int /*quad*/) { return 4 * t; }

  CAFFE_INLINE void add(const Array<Quad, 4>& a, const Array<Array<Quad, 2>, 2>& b, int depth) {
    CAFFE_UNROLL
    for (int i = 0; i < 8; ++i) {
      const int p = i / 2, pair = i % 2;
      if (p >= depth) break;
      mma<Tf32>(pairs[pair], {a[0].lanes[p], a[1].lanes[p], a[2].lanes[p], a[3].lanes[p]},
                {b[pair][0].lanes[p], b[pair][1].lanes[p]});
    }
  }

  CAFFE_INLINE Quad result(int half, int /*quad*/) const {
    return {pairs[0][2 * half], pairs[0][2 * half + 1], pairs[1][2 * half], pairs[1][2 * half + 1]};
  }
};

// One warp's rows and columns of a product. Rows, columns and terms past the end repeat the last
// one, so that loads need no branches: those terms are scaled by zero, and the rest never stored.
// It keeps no reference to the product, for the reason given at each_axis.
template <Algebra A, bool Tf32, Tiling T, class Product>
class WarpProduct {
  using Sums = TileSums<A, Tf32>;
  static constexpr int kRowLoads = 2 * T.row_tiles, kColumnLoads = Sums::kLoads * T.column_tiles;
  static constexpr int kQuadsAcross = Sums::kQuadsInRow * T.column_tiles;
  static constexpr float kRounding = Tf32 ? kTf32Rounding : 1;

 public:
  CAFFE_INLINE WarpProduct(const Product& product, Index group, Index part, Index first_row,
                           Index first_column)
      : group_(group),
        part_(part),
        first_row_(first_row),
        first_column_(first_column),
        terms_(product.terms(min(first_row, product.rows() - 1), part)) {
    CAFFE_UNROLL
    for (int i = 0; i < kRowLoads; ++i) {
      rows_[i] = product.row(group, min(first_row + 8 * i + g_, product.rows() - 1));
    }
    const bool in_bounds = Product::kPacked || product.columns() % T.block_columns(A) == 0;
    CAFFE_UNROLL
    for (int j = 0; j < kColumnLoads; ++j) {
      const Index column =
          first_column + j / Sums::kLoads * Sums::kColumns + Sums::column(g_, j % Sums::kLoads);
      columns_[j] = product.column(group, in_bounds ? column : min(column, product.columns() - 1));
    }
  }

  // Adds up one slice of the terms, 8 at a time, loading each 8 while multiplying the last.
  CAFFE_INLINE void sum(const Product& product, int slice) {
    constexpr int kStride = 8 * T.slices();
    Index first = terms_.begin + 8 * slice;
    if (first_row_ >= product.rows() || first >= terms_.end) return;
    Operands current = fetch(product, first);
#pragma unroll 2
    for (; first + kStride < terms_.end; first += kStride) {
      const Operands next = fetch(product, first + kStride);
      accumulate(product, current, first);
      current = next;
    }
    accumulate(product, current, first);
  }

  // A thread's results are numbered by row tile, half, column tile and quad.
  CAFFE_INLINE Quad result(int n) const {
    const Sums& sums = sums_[n / kQuadsAcross / 2][n % kQuadsAcross / Sums::kQuadsInRow];
    return sums.result(n / kQuadsAcross % 2, n % Sums::kQuadsInRow);
  }

  CAFFE_INLINE void store(const Product& product, int n, Quad value) const {
    const Index row = first_row_ + n / kQuadsAcross * 8 + g_;
    const Index column = first_column_ + n % kQuadsAcross / Sums::kQuadsInRow * Sums::kColumns;
    const Index channel =
        column * (A == Algebra::kReal ? 1 : 4) + Sums::channel(t_, n % Sums::kQuadsInRow);
    if (row < product.rows()) product.store(group_, part_, row, channel, value);
  }

 private:
  struct Operands {
    Array<Quad, 4> a[T.row_tiles];
    Array<Array<Quad, 2>, Sums::kLoads> b[T.column_tiles];
  };

  CAFFE_INLINE Operands fetch(const Product& product, Index first) const {
    Operands operands;
    CAFFE_UNROLL
    for (int half = 0; half < 2; ++half) {
      const auto term = product.term(terms_, min(first + 4 * half + t_, terms_.end - 1));
      CAFFE_UNROLL
      for (int i = 0; i < kRowLoads; ++i)
        operands.a[i / 2][2 * half + i % 2] = product.a(rows_[i], term);
      CAFFE_UNROLL
      for (int j = 0; j < kColumnLoads; ++j) {
        operands.b[j / Sums::kLoads][j % Sums::kLoads][half] = product.b(columns_[j], term);
      }
    }
    return operands;
  }

  CAFFE_INLINE void accumulate(const Product& product, Operands operands, Index first) {
    CAFFE_UNROLL
    for (int half = 0; half < 2; ++half) {
      const float scale = first + 4 * half + t_ < terms_.end ? kRounding : 0;
      CAFFE_UNROLL
      for (int i = 0; i < kRowLoads; ++i) {
        Quad& a = operands.a[i / 2][2 * half + i % 2];
        a = a * scale;
      }
      CAFFE_UNROLL
      for (int j = 0; j < kColumnLoads; ++j) {
        Quad& b = operands.b[j / Sums::kLoads][j % Sums::kLoads][half];
        if (!Product::kPacked) b = b * kRounding;
      }
    }
    CAFFE_UNROLL
    for (int n = 0; n < T.row_tiles * T.column_tiles; ++n) {
      const int i = n / T.column_tiles, j = n % T.column_tiles;
      sums_[i][j].add(operands.a[i], operands.b[j], product.depth());
    }
  }

  const int g_ = threadIdx.x % 32 / 4, t_ = threadIdx.x % 4;
  const Index group_, part_, first_row_, first_column_;
  const typename Product::Terms terms_;
  typename Product::Row rows_[kRowLoads];
  const float* columns_[kColumnLoads];
  Sums sums_[T.row_tiles][T.column_tiles] = {};
};

// Every sum is taken in a fixed order, so results repeat bit for bit.
template <Algebra A, bool Tf32, Tiling T, class Product>
CAFFE_INLINE void multiply(const TensorCoreJob<Product>& job, unsigned block) {
  constexpr int kSlices = T.slices(), kOwned = T.owned(A);
  const Product& product = job.product;
  // The shuffle tells the compiler that all lanes have the same warp index.
  const int lane = threadIdx.x % 32, warp = __shfl_sync(~0u, threadIdx.x / 32, 0) % 8;
  const int slice = warp % kSlices, tile = warp / kSlices;
  const BlockPlace place = BlockPlace::of(product, block, T.block_rows(), T.block_columns(A));

  WarpProduct<A, Tf32, T, Product> own(product, place.group, place.part,
                                       place.first_row + tile * 16 * T.row_tiles,
                                       place.first_column);
  own.sum(product, slice);
  if constexpr (kSlices == 1) {
    CAFFE_UNROLL
    for (int n = 0; n < kOwned; ++n) own.store(product, n, own.result(n));
  } else {
    Quad* const exchange = shared_memory<Quad>();
    CAFFE_UNROLL
    for (int n = 0; n < kOwned; ++n) exchange[(warp * kOwned + n) * 32 + lane] = own.result(n);
    __syncthreads();
    CAFFE_UNROLL
    for (int round = 0; round < ceil_div(kOwned, kSlices); ++round) {
      const int n = round * kSlices + slice;
      if (n >= kOwned) break;
      Quad total{};
      CAFFE_UNROLL
      for (int s = 0; s < kSlices; ++s) {
        total = total + exchange[((tile * kSlices + s) * kOwned + n) * 32 + lane];
      }
      own.store(product, n, total);
    }
  }
}

}  // namespace caffe::cuda
