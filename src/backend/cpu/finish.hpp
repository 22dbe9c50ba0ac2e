// A plain epilogue on sums that are still in registers. Each of its choices is made once for a
// whole column of them.
#pragma once

#ifdef __AVX2__
#include <immintrin.h>
#endif

#include "backend/cpu/real_kernels.hpp"
#include "backend/cpu/tile.hpp"

namespace caffe::cpu {
namespace {

CAFFE_INLINE Vector load_first(const float* from, Index count) {
#if defined(__AVX512F__)
  return {_mm512_maskz_loadu_ps(__mmask16((1u << count) - 1), from)};
#elif defined(__AVX2__)
  const __m256i lanes = _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7);
  return {_mm256_maskload_ps(from, _mm256_cmpgt_epi32(_mm256_set1_epi32(int(count)), lanes))};
#else
  return Vector::repeat(from[0], count > 1 ? from[1] : 0, count > 2 ? from[2] : 0, 0);
#endif
}

// AVX2's masked store is very slow on AMD's processors.
CAFFE_INLINE void store_first(Vector values, float* to, Index count) {
#ifdef __AVX512F__
  _mm512_mask_storeu_ps(to, __mmask16((1u << count) - 1), values.lanes);
#else
  alignas(Vector) float copy[kLanes];
  values.store(copy);
  if (count & 4) __builtin_memcpy(to, copy, 16);
  if (count & 2) __builtin_memcpy(to + (count & 4), copy + (count & 4), 8);
  if (count & 1) to[count - 1] = copy[count - 1];
#endif
}

template <int Count, class Visit>
CAFFE_INLINE void each_of(Visit visit) {
  [&]<int... I>(std::integer_sequence<int, I...>) CAFFE_INLINE_LAMBDA {
    (visit(std::integral_constant<int, I>()), ...);
  }(std::make_integer_sequence<int, Count>());
}

// Of sums with the same offset, the first is the one that stays.
template <bool Whole, int L, int Count, class Offset>
CAFFE_INLINE void finish(const PlainEpilogue& end, Array<Pack<L>, Count> sums, Offset offset,
                         Index channel) {
  const Index count = end.channels - channel;
  const auto load = [&](const float* from) CAFFE_INLINE_LAMBDA {
    if constexpr (Whole) {
      return Pack<L>::load(from + channel);
    } else {
      return load_first(from + channel, count);
    }
  };
  const auto change = [&](auto changed) CAFFE_INLINE_LAMBDA {
    each_of<Count>([&](int i) CAFFE_INLINE_LAMBDA { sums[i] = changed(sums[i], i); });
  };
  const auto [bias, scale, slopes] = end.affine;
  const auto [kind, slope, ceiling] = end.rectifier;
  if (scale) {
    change([a = load(scale), b = load(bias)](Pack<L> x, int) { return x * a + b; });
  } else if (bias) {
    change([b = load(bias)](Pack<L> x, int) { return x + b; });
  }
  if (slopes) change([a = load(slopes)](Pack<L> x, int) { return leaked(x, a); });
  if (end.addend) change([&](Pack<L> x, int i) { return x + load(end.addend + offset(i)); });
  if (end.gating) {
    const Rectifier gate{Rectifier::kEachComponent, slope, ceiling};
    change([&](Pack<L> x, int i) { return gate.gate(x, load(end.gating + offset(i))); });
  } else if (kind != Rectifier::kNone) {
    const auto zero = Pack<L>{}.lanes, most = Pack<L>::all(ceiling).lanes;
    if (slope == 0) {
      change([&](Pack<L> x, int) { return Pack<L>{x.lanes < zero ? zero : x.lanes}; });
    } else {
      change([a = Pack<L>::all(slope)](Pack<L> x, int) { return leaked(x, a); });
    }
    if (ceiling > 0)
      change([&](Pack<L> x, int) { return Pack<L>{x.lanes > most ? most : x.lanes}; });
  }
  float* const to = end.to + channel;
  each_of<Count>([&](int last) CAFFE_INLINE_LAMBDA {
    const int i = Count - 1 - last;
    if constexpr (Whole) {
      sums[i].store(to + offset(i));
    } else {
      store_first(sums[i], to + offset(i), count);
    }
  });
}

// For a vector that may overhang the last channel.
template <int Count, class Offset>
CAFFE_INLINE void finish_any(const PlainEpilogue& end, const Array<Vector, Count>& sums,
                             Offset offset, Index channel) {
  channel + kLanes <= end.channels ? finish<true>(end, sums, offset, channel)
                                   : finish<false>(end, sums, offset, channel);
}

// Calls visit(channel) for each vector of at least L channels. The last may overlap its neighbour.
template <int L, class Visit>
CAFFE_INLINE void each_whole_pack(Index channels, Visit visit) {
  for (Index c = 0; c < channels; c += L) visit(min(c, channels - L));
}

}  // namespace
}  // namespace caffe::cpu
