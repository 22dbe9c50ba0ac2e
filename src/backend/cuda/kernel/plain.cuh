// The float32 kernel for GPUs without TF32. A block copies eight quads of each row and column to
// shared memory, and each thread multiplies those of a few rows and columns.
#pragma once

#include "backend/cuda/kernel/instructions.cuh"
#include "backend/cuda/kernel/products.hpp"

namespace caffe::cuda {

// One quad of a row's results. It takes kColumns of the second operand.
template <Algebra A>
struct PlainSums;

template <>
struct PlainSums<Algebra::kQuaternion> {
  static constexpr int kColumns = 1;
  Mixed<4> products;

  CAFFE_INLINE void add(Quad a, const Array<Quad, 1>& b) {
    const Mixed<4> x = mix_right(a), w = mix_left(b[0]);
    products = {products.plain + w.plain * x.plain, products.sums + w.sums * x.sums};
  }
  CAFFE_INLINE Quad result() const { return unmix(products); }
};

template <>
struct PlainSums<Algebra::kReal> {
  static constexpr int kColumns = 4;
  Quad sums;

  CAFFE_INLINE void add(Quad a, const Array<Quad, 4>& b) {
    CAFFE_UNROLL
    for (int i = 0; i < 16; ++i) sums.lanes[i % 4] += a.lanes[i / 4] * b[i % 4].lanes[i / 4];
  }
  CAFFE_INLINE Quad result() const { return sums; }
};

// The rows or columns that one thread copies. Those past the last repeat it, and their results are
// never stored.
template <int Lines, class Line>
class PlainOperand {
  static constexpr int kApart = kGpuBlockThreads / PlainTile::kDepth;
  static constexpr int kCopies = ceil_div(Lines, kApart);

 public:
  template <class Describe>
  CAFFE_INLINE PlainOperand(Index first, Index count, Describe describe) {
    CAFFE_UNROLL
    for (int i = 0; i < kCopies; ++i) lines_[i] = describe(min(first + own(i), count - 1));
  }

  // Calls take(line's number, line).
  template <class Take>
  CAFFE_INLINE void each(Take take) const {
    CAFFE_UNROLL
    for (int i = 0; i < kCopies; ++i) {
      if (Lines % kApart == 0 || own(i) < Lines) take(own(i), lines_[i]);
    }
  }

 private:
  static CAFFE_INLINE int own(int i) { return threadIdx.x / PlainTile::kDepth + i * kApart; }

  Line lines_[kCopies];
};

// Every sum is taken in a fixed order, so results repeat bit for bit.
template <Algebra A, PlainTile T, class Product>
CAFFE_INLINE void multiply_plain(const PlainJob<Product>& job, unsigned block) {
  using Sums = PlainSums<A>;
  constexpr int kColumns = T.columns(A), kAcross = T.quads, kDown = kGpuBlockThreads / kAcross;
  constexpr int kOwned = T.rows / kDown;
  const Product& product = job.product;
  const BlockPlace place = BlockPlace::of(product, block, T.rows, kColumns);

  const PlainOperand<T.rows, typename Product::Row> rows(
      place.first_row, product.rows(), [&](Index i) { return product.row(place.group, i); });
  const PlainOperand<kColumns, const float*> columns(
      place.first_column, product.columns(),
      [&](Index i) { return product.column(place.group, i); });
  const auto terms = product.terms(place.first_row, place.part);

  // The odd strides spread the quads that neighbouring lanes write over the banks.
  Quad* const a = shared_memory<Quad>();
  Quad* const b = a + T.kDepth * (T.rows + 1);
  const auto a_at = [&](int k, int row) { return a + k * (T.rows + 1) + row; };
  const auto b_at = [&](int k, int column) {
    return b + k * (kColumns + 1) + column % Sums::kColumns * kAcross + column / Sums::kColumns;
  };

  // Terms that are single reals are put four to a quad.
  const int in_quad = A == Algebra::kReal && product.depth() == 1 ? 4 : 1;
  const int own_depth = threadIdx.x % T.kDepth;
  const int across = threadIdx.x % kAcross, down = threadIdx.x / kAcross;
  Sums sums[kOwned] = {};
  CAFFE_UNROLL_ON_GPU(1)
  for (Index first = terms.begin; first < terms.end; first += T.kDepth * in_quad) {
    CAFFE_UNROLL_ON_GPU(1)
    for (int lane = 0; lane < in_quad; ++lane) {
      const Index index = first + lane * T.kDepth + own_depth;
      const auto term = product.term(terms, min(index, terms.end - 1));
      const auto put = [&](Quad* to, Quad value) {
        if (index >= terms.end) value = Quad{};
        if (in_quad == 1) *to = value;
        if (in_quad == 4) to->lanes[lane] = value.lanes[0];
      };
      rows.each([&](int i, const auto& row) { put(a_at(own_depth, i), product.a(row, term)); });
      columns.each([&](int i, auto column) { put(b_at(own_depth, i), product.b(column, term)); });
    }
    __syncthreads();
    CAFFE_UNROLL_ON_GPU(2)
    for (int k = 0; k < T.kDepth; ++k) {
      Array<Quad, Sums::kColumns> own;
      CAFFE_UNROLL
      for (int j = 0; j < Sums::kColumns; ++j) own[j] = *b_at(k, across * Sums::kColumns + j);
      CAFFE_UNROLL
      for (int i = 0; i < kOwned; ++i) sums[i].add(*a_at(k, down + i * kDown), own);
    }
    __syncthreads();
  }

  const Index channel = 4 * (place.first_column / Sums::kColumns + across);
  CAFFE_UNROLL
  for (int i = 0; i < kOwned; ++i) {
    const Index row = place.first_row + down + i * kDown;
    if (row < product.rows())
      product.store(place.group, place.part, row, channel, sums[i].result());
  }
}

}  // namespace caffe::cuda
