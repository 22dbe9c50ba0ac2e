// The micro-kernel and its operand formats, for the instruction set that the including file is
// built for. Everything has internal linkage, so that no build's code can stand in for another's.
#pragma once

#ifdef __AVX512F__
#include <immintrin.h>
#endif

#include "backend/cpu/kernels.hpp"

namespace caffe::cpu {
namespace {

#if defined(__AVX512F__)
constexpr int kLanes = 16, kMostVectors = 4;
#elif defined(__AVX2__)
constexpr int kLanes = 8, kMostVectors = 2;
#else
constexpr int kLanes = 4, kMostVectors = 2;
#endif

using Vector = Pack<kLanes>;
constexpr int kShortTileRows = 2;  // for the last rows, or the only ones

// A quaternion's term is a whole AVX2 vector of each row. With 6 rows by 2 vectors, the
// second-level cache cannot deliver them, so the panels are twice as wide and take 3 rows at a
// time.
template <int Element>
constexpr bool kHasWidePanels = kLanes == Element;

// An element repeated along a row of columns: the part that meets the row's vector-th vector.
template <int Element>
CAFFE_INLINE Vector repeated(const float* element, [[maybe_unused]] int vector) {
  if constexpr (Element == 1) return Vector::all(*element);
#ifdef __AVX512F__
  return {_mm512_maskz_broadcast_f32x8(0xffff, _mm256_loadu_ps(element))};
#else
  return Vector::load(element + vector * kLanes % Element);
#endif
}

// One term of a tile's sums.
template <int Element, int Rows, int Vectors>
CAFFE_INLINE void accumulate(Vector (&sums)[Rows][Vectors], const float* const (&rows)[Rows],
                             Index offset, const float* weights) {
#ifdef __AVX2__
  if constexpr (kHasWidePanels<Element> && Rows <= 3) {
    Vector sources[Rows];
    CAFFE_UNROLL
    for (int r = 0; r < Rows; ++r) {
      sources[r] = Vector::load(rows[r] + offset);
      asm("" : "+x"(sources[r].lanes));  // or GCC loads it again for each use
    }
    CAFFE_UNROLL
    for (int v = 0; v < Vectors; ++v) {
      Vector column = Vector::load(weights + v * kLanes);
      asm("" : "+x"(column.lanes));
      CAFFE_UNROLL
      for (int r = 0; r < Rows; ++r) sums[r][v] = sums[r][v] + sources[r] * column;
    }
    return;
  }
#endif
  Vector columns[Vectors];
  CAFFE_UNROLL
  for (int v = 0; v < Vectors; ++v) columns[v] = Vector::load(weights + v * kLanes);
  CAFFE_UNROLL
  for (int r = 0; r < Rows; ++r) {
    CAFFE_UNROLL
    for (int v = 0; v < Vectors; ++v)
      sums[r][v] = sums[r][v] + repeated<Element>(rows[r] + offset, v) * columns[v];
  }
}

struct Tile {
  const float* sources;
  const Index* rows;  // kTileRows offsets into the sources
  const float* panel;
  const Term *first, *last;
  float* sums;  // kTileRows rows as wide as the panel
  bool accumulate;
  const float* ahead = panel;  // a cache line from here on is fetched with each term
};

template <int Element, int Rows, int Vectors>
__attribute__((noinline)) void multiply(const Tile& tile) {
  constexpr int kWidth = Vectors * kLanes;
  Vector sums[Rows][Vectors];
  const float* rows[Rows];
  CAFFE_UNROLL
  for (int r = 0; r < Rows; ++r) {
    rows[r] = tile.sources + tile.rows[r];
    CAFFE_UNROLL
    for (int v = 0; v < Vectors; ++v) {
      sums[r][v] = tile.accumulate ? Vector::load(tile.sums + r * kWidth + v * kLanes) : Vector{};
    }
  }
  const float* ahead = tile.ahead;
  for (const Term* term = tile.first; term != tile.last; ++term, ahead += 16) {
    __builtin_prefetch(ahead, 0, 2);
    accumulate<Element>(sums, rows, term->offset, tile.panel + term->row * kWidth);
  }
  float* const to = tile.sums;
  CAFFE_UNROLL
  for (int r = 0; r < Rows; ++r) {
    CAFFE_UNROLL
    for (int v = 0; v < Vectors; ++v) sums[r][v].store(to + r * kWidth + v * kLanes);
  }
}

template <int Element, int Rows, int Vectors = kMostVectors << kHasWidePanels<Element>>
CAFFE_INLINE void multiply(const Tile& tile, Index width) {
  if constexpr (Vectors > 1) {
    if (width < Vectors * kLanes) return multiply<Element, Rows, Vectors - 1>(tile, width);
  }
  if constexpr (Rows * Vectors > kTileRows * kMostVectors) {
    Tile half = tile;
    multiply<Element, Rows / 2, Vectors>(half);
    half.rows += Rows / 2, half.sums += Rows / 2 * Vectors * kLanes;
    multiply<Element, Rows / 2, Vectors>(half);
  } else {
    multiply<Element, Rows, Vectors>(tile);
  }
}

// In memory, each quaternion's plain quad is followed by its quad of sums.
template <int L, int Half>
constexpr int interleaved_lane(int lane) {
  const int i = Half * L + lane;
  return i / 8 * 4 + i % 4 + (i % 8 < 4 ? 0 : L);
}

template <int Quad>
constexpr int separated_lane(int lane) {
  return lane / 4 * 8 + Quad * 4 + lane % 4;
}

template <int L>
CAFFE_INLINE void store_mixed(Mixed<L> mixed, float* to) {
  shuffle<interleaved_lane<L, 0>>(mixed.plain, mixed.sums).store(to);
  shuffle<interleaved_lane<L, 1>>(mixed.plain, mixed.sums).store(to + L);
}

// L channels of a row of sums, from `channel` on.
template <int Element, int L>
CAFFE_INLINE Pack<L> load_sums(const float* row, Index channel) {
  if constexpr (Element == 1) return Pack<L>::load(row + channel);
  const Pack<L> a = Pack<L>::load(row + 2 * channel), b = Pack<L>::load(row + 2 * channel + L);
  return unmix(Mixed<L>{shuffle<separated_lane<0>>(a, b), shuffle<separated_lane<1>>(a, b)});
}

}  // namespace
}  // namespace caffe::cpu
