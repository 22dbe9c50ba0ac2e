// The tensor-core kernel behind every convolution and fully connected layer.
#pragma once

#include "cuda/device/products.hpp"

namespace caffe::cuda {

// A thread's share of a 16 x 8 by 8 x 8 product. With g = lane / 4 and t = lane % 4, it holds
// a at rows g, g + 8 and terms t, t + 4; b at column g; and c at rows g, g + 8, columns 2t, 2t + 1.
using FragmentA = Array<float, 4>;
using FragmentB = Array<float, 2>;
using FragmentC = Array<float, 4>;

#if __CUDA_ARCH__ >= 800

// The tensor core truncates to TF32; adding half a unit first makes that round to nearest.
CAFFE_INLINE unsigned tf32(float value) { return __float_as_uint(value) + 0x1000; }
CAFFE_INLINE float tf32_error(float value) {
  return value - __uint_as_float(tf32(value) & ~0x1fffu);
}

CAFFE_INLINE void mma_tf32(FragmentC& c, FragmentA a, FragmentB b) {
  asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, "
      "{%0,%1,%2,%3};"
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
      : "r"(tf32(a[0])), "r"(tf32(a[1])), "r"(tf32(a[2])), "r"(tf32(a[3])), "r"(tf32(b[0])),
        "r"(tf32(b[1])));
}

template <bool Tf32>
CAFFE_INLINE void mma(FragmentC& c, FragmentA a, FragmentB b) {
  if constexpr (Tf32) return mma_tf32(c, a, b);
  // Two more products restore what rounding took. The tensor core also truncates its sums, so the
  // running total stays outside it.
  FragmentC step{};
  mma_tf32(step, {tf32_error(a[0]), tf32_error(a[1]), tf32_error(a[2]), tf32_error(a[3])}, b);
  mma_tf32(step, a, {tf32_error(b[0]), tf32_error(b[1])});
  mma_tf32(step, a, b);
  CAFFE_UNROLL
  for (int i = 0; i < 4; ++i) c[i] += step[i];
}

#else

// Turing has no TF32, so its warps exchange the fragments and multiply in float32.
template <bool>
CAFFE_INLINE void mma(FragmentC& c, FragmentA a, FragmentB b) {
  const unsigned lane = threadIdx.x % 32;
  CAFFE_UNROLL
  for (int k = 0; k < 8; ++k) {
    CAFFE_UNROLL
    for (int i = 0; i < 4; ++i) {
      c[i] += __shfl_sync(~0u, a[k / 4 * 2 + i / 2], k % 4, 4) *
              __shfl_sync(~0u, b[k / 4], (lane % 4 * 2 + i % 2) * 4 + k % 4);
    }
  }
}

#endif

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

// Every sum is taken in a fixed order, so results repeat bit for bit.
template <Algebra A, bool Tf32, Tiling T, class Product>
CAFFE_INLINE void multiply(const TensorCoreJob<Product>& job, unsigned block) {
  using Sums = TileSums<A, Tf32>;
  constexpr int kSlices = T.slices(), kOwned = T.owned(A);
  const Product& product = job.product;
  __builtin_assume(threadIdx.x < 256);
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, g = lane / 4, t = lane % 4;
  const int slice = warp % kSlices, tile = warp / kSlices;

  const unsigned column_blocks = ceil_div(product.columns(), T.warp_columns(A) * T.column_warps);
  const unsigned row_blocks = ceil_div(product.rows(), T.block_rows());
  const Index first_column =
      (block % column_blocks * T.column_warps + tile % T.column_warps) * T.warp_columns(A);
  const Index first_row = Index(block / column_blocks % row_blocks) * T.block_rows() +
                          tile / T.column_warps * 16 * T.row_tiles;
  const Index part = block / column_blocks / row_blocks % unsigned(product.parts());
  const Index group =
      product.groups() == 1 ? 0 : block / column_blocks / row_blocks / unsigned(product.parts());

  // Rows and columns past the end repeat the last one, and are not stored.
  typename Product::Row rows[T.row_tiles][2];
  CAFFE_UNROLL
  for (int i = 0; i < 2 * T.row_tiles; ++i) {
    rows[i / 2][i % 2] = product.row(lesser(first_row + 8 * i + g, product.rows() - 1));
  }
  const auto terms = product.terms(lesser(first_row, product.rows() - 1), part);
  const bool idle = first_row >= product.rows() || first_column >= product.columns();

  Sums sums[T.row_tiles][T.column_tiles] = {};
#pragma unroll 1
  for (Index first = terms.begin + 8 * slice; !idle && first < terms.end;
       first += 8 * kSlices * T.steps) {
    Array<Quad, 4> a[T.steps][T.row_tiles] = {};
    Array<Array<Quad, 2>, Sums::kLoads> b[T.steps][T.column_tiles] = {};
    CAFFE_UNROLL
    for (int h = 0; h < 2 * T.steps; ++h) {
      const int step = h / 2, half = h % 2;
      const Index index = first + 8 * kSlices * step + 4 * half + t;
      __builtin_assume(index >= 0);
      const auto term = product.term(terms, index);
      const bool inside = index < terms.end;
      CAFFE_UNROLL
      for (int i = 0; i < 2 * T.row_tiles; ++i) {
        if (inside) a[step][i / 2][2 * half + i % 2] = product.a(group, rows[i / 2][i % 2], term);
      }
      CAFFE_UNROLL
      for (int j = 0; j < T.column_tiles * Sums::kLoads; ++j) {
        const int column_tile = j / Sums::kLoads, load = j % Sums::kLoads;
        const Index column = first_column + column_tile * Sums::kColumns + Sums::column(g, load);
        if (inside) {
          b[step][column_tile][load][half] =
              product.b(group, term, lesser(column, product.columns() - 1));
        }
      }
    }
    CAFFE_UNROLL
    for (int n = 0; n < T.steps * T.row_tiles * T.column_tiles; ++n) {
      const int j = n % T.column_tiles, i = n / T.column_tiles % T.row_tiles;
      const int step = n / T.column_tiles / T.row_tiles;
      sums[i][j].add(a[step][i], b[step][j], product.depth());
    }
  }

  // A thread's results are numbered by row tile, half, column tile and quad.
  constexpr int kAcross = T.column_tiles * Sums::kQuadsInRow;
  const auto result = [&](int n) {
    return sums[n / kAcross / 2][n % kAcross / Sums::kQuadsInRow].result(n / kAcross % 2,
                                                                         n % Sums::kQuadsInRow);
  };
  const auto store = [&](int n, Quad value) {
    const Index row = first_row + n / kAcross * 8 + g;
    const Index column = first_column + n % kAcross / Sums::kQuadsInRow * Sums::kColumns;
    const Index channel =
        column * (A == Algebra::kReal ? 1 : 4) + Sums::channel(t, n % Sums::kQuadsInRow);
    if (row < product.rows()) product.store(group, part, row, channel, value);
  };
  if constexpr (kSlices == 1) {
    CAFFE_UNROLL
    for (int n = 0; n < kOwned; ++n) store(n, result(n));
  } else {
    extern __shared__ Quad exchange[];
    CAFFE_UNROLL
    for (int n = 0; n < kOwned; ++n) exchange[(warp * kOwned + n) * 32 + lane] = result(n);
    __syncthreads();
    CAFFE_UNROLL
    for (int round = 0; round < ceil_div(kOwned, kSlices); ++round) {
      const int n = round * kSlices + slice;
      if (n >= kOwned) break;
      Quad total{};
      CAFFE_UNROLL
      for (int s = 0; s < kSlices; ++s)
        total = total + exchange[((tile * kSlices + s) * kOwned + n) * 32 + lane];
      store(n, total);
    }
  }
}

}  // namespace caffe::cuda
