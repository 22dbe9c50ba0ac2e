// Pack<L>: L floats that are one SIMD register on the CPU and L scalars on the GPU.
// Every four lanes form a quad, which holds one quaternion or four real channels.
#pragma once

#include "caffe/kernel/portable.hpp"

#ifndef CAFFE_DEVICE_CODE
#include <utility>
#endif

namespace caffe {

#ifdef CAFFE_DEVICE_CODE

template <int L>
struct alignas(16) Pack {
  static_assert(L == 4);
  float lanes[L];
  static CAFFE_INLINE Pack load(const float* from) {
    const float4 v = *reinterpret_cast<const float4*>(from);
    return {v.x, v.y, v.z, v.w};
  }
  CAFFE_INLINE void store(float* to) const {
    *reinterpret_cast<float4*>(to) = {lanes[0], lanes[1], lanes[2], lanes[3]};
  }
  static CAFFE_INLINE Pack repeat(float a, float b, float c, float d) { return {a, b, c, d}; }
  static CAFFE_INLINE Pack all(float v) { return {v, v, v, v}; }
};

#define CAFFE_LANEWISE(a, op, b)                                                 \
  {a.lanes[0] op b.lanes[0], a.lanes[1] op b.lanes[1], a.lanes[2] op b.lanes[2], \
   a.lanes[3] op b.lanes[3]}

template <int A, int B, int C, int D, int L>
CAFFE_INLINE Pack<L> swizzle(Pack<L> p) {
  return {p.lanes[A], p.lanes[B], p.lanes[C], p.lanes[D]};
}

template <int L>
CAFFE_INLINE Pack<L> where_negative(Pack<L> key, Pack<L> then, Pack<L> otherwise) {
  CAFFE_UNROLL
  for (int i = 0; i < L; ++i) {
    if (__float_as_int(key.lanes[i]) < 0) otherwise.lanes[i] = then.lanes[i];
  }
  return otherwise;
}

template <int L>
CAFFE_INLINE void store_top_bytes(Pack<L> p, unsigned char* to) {
  const auto pair = [&](int i) {
    return __byte_perm(__float_as_uint(p.lanes[i]), __float_as_uint(p.lanes[i + 1]), 0x73);
  };
  *reinterpret_cast<unsigned*>(to) = __byte_perm(pair(0), pair(2), 0x5410);
}

template <int L>
CAFFE_INLINE Pack<L> load_top_bytes(const unsigned char* from) {
  const unsigned bytes = *reinterpret_cast<const unsigned*>(from);
  const auto lane = [&](int i) { return __uint_as_float(__byte_perm(bytes, 0, i << 12 | 0x444)); };
  return {lane(0), lane(1), lane(2), lane(3)};
}

#else

template <class T, int L>
struct NativeVector {
  typedef T Type __attribute__((vector_size(sizeof(T) * L)));
};

template <int L>
struct Pack {
  using Floats = typename NativeVector<float, L>::Type;
  using Bits = typename NativeVector<int, L>::Type;
  Floats lanes;

  static CAFFE_INLINE Pack load(const float* from) {
    Floats values;
    __builtin_memcpy(&values, from, sizeof values);
    return {values};
  }
  CAFFE_INLINE void store(float* to) const {
    typedef float Unaligned __attribute__((vector_size(4 * L), aligned(4)));
    *reinterpret_cast<Unaligned*>(to) = lanes;
  }
  static CAFFE_INLINE Pack repeat(float a, float b, float c, float d) {
    return repeat(a, b, c, d, std::make_integer_sequence<int, L>());
  }
  static CAFFE_INLINE Pack all(float v);

 private:
  template <int... I>
  static CAFFE_INLINE Pack repeat(float a, float b, float c, float d,
                                  std::integer_sequence<int, I...>) {
    return {Floats{(I % 4 == 0 ? a : I % 4 == 1 ? b : I % 4 == 2 ? c : d)...}};
  }
};

#define CAFFE_LANEWISE(a, op, b) {a.lanes op b.lanes}

template <auto Source, int L, int... I>
CAFFE_INLINE Pack<L> shuffle(Pack<L> a, Pack<L> b, std::integer_sequence<int, I...>) {
#ifdef __clang__
  return {__builtin_shufflevector(a.lanes, b.lanes, Source(I)...)};
#else
  return {__builtin_shuffle(a.lanes, b.lanes,
                            typename Pack<L>::Bits{std::integral_constant<int, Source(I)>()...})};
#endif
}

// Lane i of the result is lane Source(i) of a followed by b.
template <auto Source, int L>
CAFFE_INLINE Pack<L> shuffle(Pack<L> a, Pack<L> b) {
  return shuffle<Source>(a, b, std::make_integer_sequence<int, L>());
}

constexpr int first_lane(int) { return 0; }

// As a shuffle, because GCC would fill the lanes one by one after inlining into a function built
// for a wider instruction set.
template <int L>
CAFFE_INLINE Pack<L> Pack<L>::all(float v) {
  return shuffle<first_lane>(Pack{Floats{v}}, Pack{Floats{v}});
}

template <int A, int B, int C, int D>
constexpr int swizzled_lane(int lane) {
  constexpr int order[] = {A, B, C, D};
  return lane / 4 * 4 + order[lane % 4];
}

// Reorders the lanes of each quad.
template <int A, int B, int C, int D, int L>
CAFFE_INLINE Pack<L> swizzle(Pack<L> p) {
  return shuffle<swizzled_lane<A, B, C, D> >(p, p);
}

// Selects by sign bit, so -0 is negative. GCC would turn a comparison into scalar code when it
// inlines this into a function built for a wider instruction set.
template <int L>
CAFFE_INLINE Pack<L> where_negative(Pack<L> key, Pack<L> then, Pack<L> otherwise) {
  using Bits = typename Pack<L>::Bits;
  const Bits mask = Bits(key.lanes) >> 31;
  return {typename Pack<L>::Floats((Bits(then.lanes) & mask) | (Bits(otherwise.lanes) & ~mask))};
}

template <int L>
CAFFE_INLINE Pack<L> magnitude(Pack<L> p) {
  return {typename Pack<L>::Floats(typename Pack<L>::Bits(p.lanes) & 0x7fffffff)};
}

// A float's top byte keeps its sign and whether it is zero.
template <int L>
CAFFE_INLINE void store_top_bytes(Pack<L> p, unsigned char* to) {
  using Bytes = typename NativeVector<unsigned char, L>::Type;
  const Bytes bytes = __builtin_convertvector(typename Pack<L>::Bits(p.lanes) >> 24, Bytes);
  __builtin_memcpy(to, &bytes, L);
}

template <int L>
CAFFE_INLINE Pack<L> load_top_bytes(const unsigned char* from) {
  typename Pack<L>::Bits bits;
  for (int i = 0; i < L; ++i) bits[i] = from[i];
  return {typename Pack<L>::Floats(bits << 24)};
}

#endif

#define CAFFE_PACK_OPERATOR(op)                            \
  template <int L>                                         \
  CAFFE_INLINE Pack<L> operator op(Pack<L> a, Pack<L> b) { \
    return CAFFE_LANEWISE(a, op, b);                       \
  }                                                        \
  template <int L>                                         \
  CAFFE_INLINE Pack<L> operator op(Pack<L> a, float b) {   \
    return a op Pack<L>::all(b);                           \
  }

CAFFE_PACK_OPERATOR(+)
CAFFE_PACK_OPERATOR(-)
CAFFE_PACK_OPERATOR(*)
CAFFE_PACK_OPERATOR(/)

#undef CAFFE_PACK_OPERATOR
#undef CAFFE_LANEWISE

using Quad = Pack<4>;

template <int L>
CAFFE_INLINE Pack<L> square_root(Pack<L> p) {
  alignas(16) float values[L];
  p.store(values);
  for (int i = 0; i < L; ++i) values[i] = sqrtf(values[i]);
  return Pack<L>::load(values);
}

template <int L>
CAFFE_INLINE Pack<L> maximum(Pack<L> a, Pack<L> b) {
  return where_negative(a - b, b, a);
}

#ifdef CAFFE_DEVICE_CODE

CAFFE_INLINE void transpose(Array<Quad, 4>& square) {
  const Array<Quad, 4> old = square;
  CAFFE_UNROLL
  for (int i = 0; i < 16; ++i) square[i / 4].lanes[i % 4] = old[i % 4].lanes[i / 4];
}

CAFFE_INLINE Quad first_of_each_quad(const Array<Quad, 4>& p) {
  return {p[0].lanes[0], p[1].lanes[0], p[2].lanes[0], p[3].lanes[0]};
}

template <int L>
CAFFE_INLINE Quad spread_over_quads(const float* values, Index /*stride*/) {
  return Quad::all(*values);
}

CAFFE_INLINE float maximum(float a, float b) { return fmaxf(a, b); }
CAFFE_INLINE float exp_of_negative(float x) { return __expf(x); }

#else

template <int L, int Half>
constexpr int zipped_lane(int lane) {
  return lane / 2 + Half * L / 2 + lane % 2 * L;
}

template <int L>
CAFFE_INLINE void transpose(Array<Pack<L>, L>& square) {
  CAFFE_UNROLL
  for (int round = 1; round < L; round *= 2) {
    const Array<Pack<L>, L> old = square;
    CAFFE_UNROLL
    for (int i = 0; i < L / 2; ++i) {
      square[2 * i] = shuffle<zipped_lane<L, 0> >(old[i], old[i + L / 2]);
      square[2 * i + 1] = shuffle<zipped_lane<L, 1> >(old[i], old[i + L / 2]);
    }
  }
}

constexpr int even_lane(int lane) { return 2 * lane; }
constexpr int quad_of_lane(int lane) { return lane / 4; }

template <int L>
CAFFE_INLINE Pack<L> first_of_each_quad(const Array<Pack<L>, 4>& p) {
  return shuffle<even_lane>(shuffle<even_lane>(p[0], p[1]), shuffle<even_lane>(p[2], p[3]));
}

// Each of L / 4 values fills a quad.
template <int L>
CAFFE_INLINE Pack<L> spread_over_quads(const float* values, Index stride) {
  const auto value = [&](int i) { return i < L / 4 ? values[i * stride] : 0; };
  const Pack<L> first{{value(0), value(1), value(2), value(3)}};
  return shuffle<quad_of_lane>(first, first);
}

// For x <= 0, with a relative error of 2e-7 plus that of x itself, and never below e^-87.
template <int L>
CAFFE_INLINE Pack<L> exp_of_negative(Pack<L> x) {
  using Bits = typename Pack<L>::Bits;
  constexpr float kRounder = 0x1.8p23f + 127;  // leaves a biased exponent in the lowest bits
  const Pack<L> twos = where_negative(x + 87.f, Pack<L>::all(-87), x) * 1.44269504f;
  const Pack<L> shifted = twos + kRounder, rest = twos - (shifted - kRounder);
  const Pack<L> power =
      ((((rest * 1.3276472e-3f + 9.6755413e-3f) * rest + 5.5507133e-2f) * rest + 0.24022120f) *
           rest +
       0.69314697f) *
          rest +
      1.0000001f;
  return power * Pack<L>{typename Pack<L>::Floats(Bits(shifted.lanes) << 23)};
}

#endif

// Calls visit<Width>(channel) across the channels: L at a time, then by quads.
template <int L, class Visit>
CAFFE_INLINE void each_pack(Index channels, Visit visit) {
  Index c = 0;
  if constexpr (L > 4) {
    for (; c + L <= channels; c += L) visit.template operator()<L>(c);
  }
  for (; c < channels; c += 4) visit.template operator()<4>(c);
}

}  // namespace caffe
