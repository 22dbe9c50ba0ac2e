// The micro-kernel of the products of plain matrices: up to 6 rows by 2 vectors.
#pragma once

#include "caffe/kernel/pack.hpp"

namespace caffe::cpu {

inline constexpr int kMatrixTileRows = 6;

// Only a function that is built for the instruction set makes this one load, with no shuffle.
inline void load_into_lanes(const float* from, Pack<4>& to) { to = Pack<4>::all(*from); }
#ifdef __x86_64__
__attribute__((target("avx2"))) inline void load_into_lanes(const float* from, Pack<8>& to) {
  to.lanes = *from - Pack<8>::Floats{};
}
__attribute__((target("avx512f"))) inline void load_into_lanes(const float* from, Pack<16>& to) {
  to.lanes = *from - Pack<16>::Floats{};
}
#endif

// Some rows of a matrix, times a panel whose rows lie together.
struct MatrixTile {
  const float* from;
  Index rows, terms, row_stride, term_stride;
  const float* panel;
};

// Calls take(row, column, sums) for each vector of results.
template <int L, int Vectors, int Rows, class Take>
CAFFE_INLINE void multiply_tile(const MatrixTile& tile, Index first, Take take) {
  Array<Pack<L>, Rows * Vectors> sums{};
  const float* starts[Rows];
  CAFFE_UNROLL
  for (int r = 0; r < Rows; ++r)
    starts[r] = tile.from + min(first + r, tile.rows - 1) * tile.row_stride;
  const float* panel = tile.panel;
  const float* const end = panel + tile.terms * L * Vectors;
  for (Index offset = 0; panel != end; panel += L * Vectors, offset += tile.term_stride) {
    CAFFE_UNROLL
    for (int r = 0; r < Rows; ++r) {
      Pack<L> factor;
      load_into_lanes(starts[r] + offset, factor);
      CAFFE_UNROLL
      for (int v = 0; v < Vectors; ++v)
        sums[r * Vectors + v] = sums[r * Vectors + v] + factor * Pack<L>::load(panel + v * L);
    }
  }
  CAFFE_UNROLL
  for (int i = 0; i < Rows * Vectors; ++i) {
    if (i / Vectors < Rows - 1 || first + Rows <= tile.rows)
      take(first + i / Vectors, i % Vectors * L, sums[i]);
  }
}

template <int L, int Vectors, class Take>
CAFFE_INLINE void multiply_rows(const MatrixTile& tile, Take take) {
  Index first = 0;
  // Eight rows are better done as two fours, since two rows leave the multipliers waiting.
  for (; tile.rows - first > 8 || (tile.rows - first - 1) / 2 == 2; first += kMatrixTileRows)
    multiply_tile<L, Vectors, kMatrixTileRows>(tile, first, take);
  for (; tile.rows - first > 2; first += 4) multiply_tile<L, Vectors, 4>(tile, first, take);
  if (first < tile.rows) multiply_tile<L, Vectors, 2>(tile, first, take);
}

// Calls visit<Vectors>(column) for each panel of columns from `first` on.
template <int L, class Visit>
CAFFE_INLINE void each_panel(Index first, Index end, Visit visit) {
  for (; first + L < end; first += 2 * L) visit.template operator()<2>(first);
  if (first < end) visit.template operator()<1>(first);
}

}  // namespace caffe::cpu
