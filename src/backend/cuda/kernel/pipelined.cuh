// The tensor-core kernel for large products. A block copies its operands into shared memory two
// stages ahead of its multiplications, so that all its warps share each load.
#pragma once

#include "backend/cuda/kernel/multiply.cuh"
#include "backend/cuda/kernel/pipelined_products.hpp"

namespace caffe::cuda {

// One operand's share of a stage. Both orders are permuted so that the quads which eight
// neighbouring lanes read at once lie in different banks.
template <int Lines, bool QuadsAlongTerms>
class PipelinedOperand {
  static constexpr int kCopies = Lines * PipelinedTile::kDepth / 4 / kGpuBlockThreads;
  static constexpr int kAcross = QuadsAlongTerms ? PipelinedTile::kDepth / 4 : Lines / 4;

 public:
  static constexpr int kTerms = QuadsAlongTerms ? PipelinedTile::kDepth / 4 : PipelinedTile::kDepth;

  // The line of this thread's i-th copy.
  static CAFFE_INLINE int line(int i) { return QuadsAlongTerms ? down(i) : 4 * across(); }

  template <class Product, class Describe>
  static CAFFE_INLINE void fetch(const Product& product, Describe line_of_copy, Index first,
                                 Quad* to) {
    const bool overhangs = product.terms() % (kTerms * product.parts()) != 0;
    CAFFE_UNROLL
    for (int i = 0; i < kCopies; ++i) {
      const Index term = first + (QuadsAlongTerms ? across() : down(i));
      const PipelinedQuad quad = product.find(line_of_copy(i), term);
      const bool exists = quad.exists && (!overhangs || term < product.terms());
      start_copy(to + slot(down(0), across()) + i * kGpuBlockThreads,
                 quad.tensor + (exists ? quad.offset : 0), exists);
    }
  }

  // Four lines from `line + 32 * square` on, by four of the 16 reals in one half of a stage. What
  // the permutation leaves alone is added apart, or each address would take a register.
  static CAFFE_INLINE Array<Quad, 4> read(const Quad* from, int line, int square, int half) {
    const int t = threadIdx.x % 4;
    from += QuadsAlongTerms ? slot(line, 4 * half + t) : slot(t, line / 4);
    Array<Quad, 4> quads;
    CAFFE_UNROLL
    for (int i = 0; i < 4; ++i) {
      quads[i] = from[QuadsAlongTerms ? (32 * square + i) * kAcross
                                      : (16 * half + 4 * i) * kAcross + 8 * square];
    }
    if (!QuadsAlongTerms) transpose(quads);
    return quads;
  }

 private:
  static CAFFE_INLINE int across() { return threadIdx.x % kAcross; }
  static CAFFE_INLINE int down(int i) {
    return threadIdx.x % kGpuBlockThreads / kAcross + i * (kGpuBlockThreads / kAcross);
  }
  static CAFFE_INLINE int slot(int down, int across) {
    return down * kAcross + (across ^ (QuadsAlongTerms ? down & 4 : (down & 3) * 2));
  }
};

// A warp's sums of 32 rows by 32 columns. The tensor cores' rows and columns are dealt out so that
// lane 4g + t has rows 4g .. 4g + 3 and columns 8t .. 8t + 7.
template <bool Tf32>
struct SquareSums {
  FragmentC sums[2][4] = {};

  CAFFE_INLINE void add(const Array<Quad, 4>& a, const Array<Quad, 4>& b) {
    CAFFE_UNROLL
    for (int i = 0; i < 16; ++i) {
      const int k = i / 8 * 2, r = i / 4 % 2 * 2, n = i % 4;
      mma<Tf32>(sums[r / 2][n],
                {a[r].lanes[k], a[r + 1].lanes[k], a[r].lanes[k + 1], a[r + 1].lanes[k + 1]},
                {b[n].lanes[k], b[n].lanes[k + 1]});
    }
  }

  CAFFE_INLINE Quad result(int row, int quad) const {
    const int i = row % 2 * 2 + quad;
    return {sums[row / 2][0][i], sums[row / 2][1][i], sums[row / 2][2][i], sums[row / 2][3][i]};
  }
};

template <bool Tf32, PipelinedTile T, class Product>
CAFFE_INLINE void multiply_pipelined(const PipelinedJob<Product>& job, unsigned block) {
  constexpr bool kAlongTerms = Product::kQuadsAlongTerms;
  constexpr int kWarpsAcross = T.columns / 32, kSquares = T.rows * kWarpsAcross / kGpuBlockThreads;
  const Product& product = job.product;
  const BlockPlace place = BlockPlace::of(product, block, T.rows, T.columns);
  const Index first_row = place.first_row, first_column = place.first_column;
  const Index part = place.part, group = place.group;

  using Rows = PipelinedOperand<T.rows, kAlongTerms>;
  using Columns = PipelinedOperand<T.columns, kAlongTerms>;
  constexpr int kTerms = Rows::kTerms, kColumnsStart = T.rows * T.kDepth / 4;
  const Index steps = ceil_div(ceil_div(product.terms(), kTerms), product.parts());
  Quad* const memory = shared_memory<Quad>();

  // Lines past the last repeat it, and their results are never stored. Where a thread copies
  // several rows, it has no registers for them, and finds them in a table.
  using Row = typename Product::Row;
  Row* const table = reinterpret_cast<Row*>(memory + T.kStages * T.stage_quads());
  const Index described = first_row + (kAlongTerms ? threadIdx.x % T.rows : Rows::line(0));
  const Row own = product.row(group, min(described, product.rows() - (kAlongTerms ? 1 : 4)));
  if constexpr (kAlongTerms) {
    if (threadIdx.x < T.rows) table[threadIdx.x] = own;
    __syncthreads();
  }
  const auto row_of_copy = [&](int i) { return kAlongTerms ? table[Rows::line(i)] : own; };
  const auto column_of_copy = [&](int i) {
    // Packed weights may be read past their end.
    const Index column = first_column + Columns::line(i);
    return product.column(group, kAlongTerms ? column : min(column, product.columns() - 4));
  };

  const auto fetch = [&](Index step, int stage) {
    if (step < steps) {
      const Index first = (part * steps + step) * kTerms;
      Quad* const to = memory + stage * T.stage_quads();
      Rows::fetch(product, row_of_copy, first, to);
      Columns::fetch(product, column_of_copy, first, to + kColumnsStart);
    }
    close_copy_group();
  };
  const auto rounded = [](Array<Quad, 4> square) {
    CAFFE_UNROLL
    for (int i = 0; Tf32 && i < 4; ++i) square[i] = square[i] * kTf32Rounding;
    return square;
  };

  const int warp = threadIdx.x / 32, g = threadIdx.x % 32 / 4;
  const int own_row = warp / kWarpsAcross * 32 * kSquares + 4 * g,
            warp_column = warp % kWarpsAcross * 32;
  SquareSums<Tf32> sums[kSquares];
  CAFFE_UNROLL
  for (int stage = 0; stage < T.kStages - 1; ++stage) fetch(stage, stage);
  int stage = 0;
  CAFFE_UNROLL_ON_GPU(1)
  for (Index step = 0; step < steps; ++step, stage = stage + 1 == T.kStages ? 0 : stage + 1) {
    wait_for_copies<T.kStages - 2>();
    __syncthreads();  // everyone's copies have arrived, and nobody still reads the stage before
    fetch(step + T.kStages - 1, stage == 0 ? T.kStages - 1 : stage - 1);
    const Quad* const from = memory + stage * T.stage_quads();
    // The large tile has no registers for both halves beside a correlation's addresses, or
    // remainders.
    CAFFE_UNROLL_ON_GPU(((kAlongTerms || !Tf32) && kSquares > 1 ? 1 : 2))
    for (int half = 0; half < 2; ++half) {
      Array<Quad, 4> b = Columns::read(from + kColumnsStart, warp_column + 4 * g, 0, half);
      if (!kAlongTerms) b = rounded(b);  // packed weights have been
      CAFFE_UNROLL
      for (int s = 0; s < kSquares; ++s)
        sums[s].add(rounded(Rows::read(from, own_row, s, half)), b);
    }
  }

  CAFFE_UNROLL
  for (int i = 0; i < 8 * kSquares; ++i) {
    const int s = i / 8, r = i / 2 % 4, quad = i % 2;
    const Index row = first_row + own_row + 32 * s + r;
    const Index column = first_column + warp_column + threadIdx.x % 4 * 8 + 4 * quad;
    if (row < product.rows() && column < product.columns())
      product.store(group, part, row, column, sums[s].result(r, quad));
  }
}

}  // namespace caffe::cuda
