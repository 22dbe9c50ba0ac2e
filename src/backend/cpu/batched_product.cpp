// No operand lasts long enough to be worth packing ahead. So a is read where it lies, and a panel
// of b is copied into the first-level cache just before all of a's rows meet it.
#include "backend/cpu/batched_product.hpp"

namespace caffe::cpu {

// A unit is a block of one product's rows.
struct BatchedProductJob {
  static constexpr int kRows = 6, kPanelTerms = 192;
  static constexpr Index kBlockRows = 48 * kRows;
  BatchedProduct product;
  Index blocks;
};

namespace {

// One block, from the first of its rows.
struct Block {
  const float *a, *b;
  float* c;
  Index rows;
};

template <int L, int Vectors>
CAFFE_INLINE void pack_panel(const Matrices<const float>& b, const float* from, Index terms,
                             Index columns, float* panel) {
  constexpr int kWidth = L * Vectors;
  for (int first = 0; first < kWidth; first += L, from += L * b.column_stride, columns -= L) {
    float* const to = panel + first;
    Index k = 0;
    if (columns >= L && b.column_stride == 1) {
      for (; k < terms; ++k) Pack<L>::load(from + k * b.row_stride).store(to + k * kWidth);
    } else if (columns >= L && b.row_stride == 1) {
      for (; k + L <= terms; k += L) {
        Array<Pack<L>, L> square;
        CAFFE_UNROLL
        for (int i = 0; i < L; ++i) square[i] = Pack<L>::load(from + i * b.column_stride + k);
        transpose(square);
        CAFFE_UNROLL
        for (int i = 0; i < L; ++i) square[i].store(to + (k + i) * kWidth);
      }
    }
    for (; k < terms; ++k) {
      Pack<L>{}.store(to + k * kWidth);
      for (Index i = 0; i < min(columns, L); ++i)
        to[k * kWidth + i] = from[k * b.row_stride + i * b.column_stride];
    }
  }
}

// Rows past the last repeat it.
template <int L, int Vectors>
CAFFE_INLINE auto sum_tile(const Matrices<const float>& a, const float* from, Index rows,
                           Index terms, const float* panel) {
  constexpr int kRows = BatchedProductJob::kRows;
  Array<Pack<L>, kRows * Vectors> sums{};
  const float* starts[kRows];
  CAFFE_UNROLL
  for (int r = 0; r < kRows; ++r) starts[r] = from + min(Index(r), rows - 1) * a.row_stride;
  const float* const end = panel + terms * L * Vectors;
  for (Index offset = 0; panel != end; panel += L * Vectors, offset += a.column_stride) {
    CAFFE_UNROLL
    for (int i = 0; i < kRows * Vectors; ++i) {
      sums[i] = sums[i] +
                Pack<L>::all(starts[i / Vectors][offset]) * Pack<L>::load(panel + i % Vectors * L);
    }
  }
  return sums;
}

template <int L, int Vectors>
CAFFE_INLINE void multiply_panel(const BatchedProduct& product, const Block& block, Index column) {
  constexpr int kRows = BatchedProductJob::kRows, kWidth = L * Vectors;
  constexpr int kTerms = BatchedProductJob::kPanelTerms;
  const auto& [outer, inner, all_rows, all_columns, all_terms, a, b, c, scale] = product;
  const Index columns = min(all_columns - column, kWidth);
  const Index run = round_up(ceil_div(all_terms, ceil_div(all_terms, kTerms)), L);
  alignas(64) float panel[kTerms * kWidth], edge[kRows * kWidth];
  for (Index k = 0; k < all_terms; k += run) {
    const Index terms = min(all_terms - k, run);
    pack_panel<L, Vectors>(b, block.b + k * b.row_stride + column * b.column_stride, terms, columns,
                           panel);
    for (Index row = 0; row < block.rows; row += kRows) {
      const Index rows = min(block.rows - row, kRows);
      const auto sums = sum_tile<L, Vectors>(a, block.a + row * a.row_stride + k * a.column_stride,
                                             rows, terms, panel);
      float* const to = block.c + row * c.row_stride + column * c.column_stride;
      const bool is_whole = columns == kWidth && c.column_stride == 1;
      CAFFE_UNROLL
      for (int i = 0; i < kRows * Vectors; ++i) {
        if (i / Vectors >= rows) break;
        float* const own =
            is_whole ? to + i / Vectors * c.row_stride + i % Vectors * L : edge + i * L;
        const Pack<L> share = sums[i] * scale;
        (is_whole && k > 0 ? share + Pack<L>::load(own) : share).store(own);
      }
      for (Index r = 0; !is_whole && r < rows; ++r) {
        for (Index i = 0; i < columns; ++i) {
          float& own = to[r * c.row_stride + i * c.column_stride];
          own = k > 0 ? own + edge[r * kWidth + i] : edge[r * kWidth + i];
        }
      }
    }
  }
}

}  // namespace

template <int L>
CAFFE_INLINE void loop(const BatchedProductJob& job, Index begin, Index end) {
  const BatchedProduct& product = job.product;
  for (Index unit = begin; unit < end; ++unit) {
    const Index batch = unit / job.blocks, part = unit % job.blocks;
    const Index outer = batch / product.inner, inner = batch % product.inner;
    const Index first = product.rows * part / job.blocks;
    const Block block{product.a.at(outer, inner, first), product.b.at(outer, inner),
                      product.c.at(outer, inner, first),
                      product.rows * (part + 1) / job.blocks - first};
    Index column = 0;
    for (; column + L < product.columns; column += 2 * L)
      multiply_panel<L, 2>(product, block, column);
    if (column < product.columns) multiply_panel<L, 1>(product, block, column);
  }
}

void record_batched_product(Recorder& recorder, const BatchedProduct& product) {
  constexpr Index kLeastBlockRows = 4 * BatchedProductJob::kRows, kProductsPerCycle = 8;
  const Index batches = product.outer * product.inner;
  const Index blocks = max(ceil_div(product.rows, BatchedProductJob::kBlockRows),
                           min(ceil_div(cpu_threads(), batches), product.rows / kLeastBlockRows));
  recorder.add(
      BatchedProductJob{product, blocks},
      {task_for<BatchedProductJob>(recorder.backend()->instruction_set()), batches * blocks,
       batches * product.rows * product.columns * product.terms / kProductsPerCycle},
      {});
}

}  // namespace caffe::cpu
