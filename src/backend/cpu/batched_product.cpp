// No operand lasts long enough to be worth packing ahead. So a is read where it lies, and a panel
// of b is copied into the first-level cache just before all of a's rows meet it.
#include "backend/cpu/batched_product.hpp"

#include "backend/cpu/matrix_tile.hpp"

namespace caffe::cpu {

// A unit is a block of one product's rows.
struct BatchedProductJob {
  static constexpr int kPanelTerms = 192;
  static constexpr Index kBlockRows = 32 * kMatrixTileRows;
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

template <int L, int Vectors>
CAFFE_INLINE void multiply_panel(const BatchedProduct& product, const Block& block, Index column) {
  constexpr int kWidth = L * Vectors, kTerms = BatchedProductJob::kPanelTerms;
  const Matrices<const float>&a = product.a, &b = product.b;
  const Matrices<float>& c = product.c;
  const Index columns = min(product.columns - column, kWidth);
  const Index run = round_up(ceil_div(product.terms, ceil_div(product.terms, kTerms)), L);
  alignas(64) float panel[kTerms * kWidth], edge[BatchedProductJob::kBlockRows * kWidth];

  // Results that are not whole vectors in c are added up elsewhere first.
  float* const results = block.c + column * c.column_stride;
  const bool is_whole = columns == kWidth && c.column_stride == 1;
  float* const to = is_whole ? results : edge;
  const Index stride = is_whole ? c.row_stride : kWidth;
  for (Index k = 0; k < product.terms; k += run) {
    const Index terms = min(product.terms - k, run);
    pack_panel<L, Vectors>(b, block.b + k * b.row_stride + column * b.column_stride, terms, columns,
                           panel);
    multiply_rows<L, Vectors>(
        {block.a + k * a.column_stride, block.rows, terms, a.row_stride, a.column_stride, panel},
        [&](Index row, int i, Pack<L> sums) CAFFE_INLINE_LAMBDA {
          float* const own = to + row * stride + i;
          (k > 0 ? sums * product.scale + Pack<L>::load(own) : sums * product.scale).store(own);
        });
  }
  for (Index row = 0; !is_whole && row < block.rows; ++row) {
    for (Index i = 0; i < columns; ++i)
      results[row * c.row_stride + i * c.column_stride] = edge[row * kWidth + i];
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
    each_panel<L>(0, product.columns, [&]<int Vectors>(Index column) CAFFE_INLINE_LAMBDA {
      multiply_panel<L, Vectors>(product, block, column);
    });
  }
}

void record_batched_product(Recorder& recorder, const BatchedProduct& product) {
  constexpr Index kLeastBlockRows = 4 * kMatrixTileRows, kProductsPerCycle = 8;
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
