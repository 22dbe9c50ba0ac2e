// Quaternion algebra on packs: each quad is (r, i, j, k).
#pragma once

#include "caffe/kernel/pack.hpp"

namespace caffe {

// Numbering the units 1, i, j, k as 0 to 3, unit a times unit b is this sign times unit a ^ b.
CAFFE_INLINE constexpr float hamilton_sign(int a, int b) {
  constexpr int kNegative = 0b1100'0110'1010'0000;  // bit 4a + b
  return kNegative >> (4 * a + b) & 1 ? -1.f : 1.f;
}

template <int L>
CAFFE_INLINE Pack<L> conjugate(Pack<L> q) {
  return q * Pack<L>::repeat(1, -1, -1, -1);
}

// The real part, in all four lanes.
template <int L>
CAFFE_INLINE Pack<L> real_part(Pack<L> q) {
  return swizzle<0, 0, 0, 0>(q);
}

// The dot product, in all four lanes.
template <int L>
CAFFE_INLINE Pack<L> dot(Pack<L> p, Pack<L> q) {
  const Pack<L> products = p * q;
  // Both operands come from swizzles so that no lane is rounded differently by a fused multiply.
  const Pack<L> pairs = swizzle<0, 0, 2, 2>(products) + swizzle<1, 1, 3, 3>(products);
  return swizzle<0, 0, 0, 0>(pairs) + swizzle<2, 2, 2, 2>(pairs);
}

template <int L>
CAFFE_INLINE Pack<L> squared_norm(Pack<L> q) {
  return dot(q, q);
}

// Zero for zero, or for a quaternion so small that its square is.
template <int L>
CAFFE_INLINE Pack<L> inverse_norm(Pack<L> q) {
  const Pack<L> square = squared_norm(q);
  return where_negative(square - 1e-30f, Pack<L>{}, Pack<L>::all(1) / square_root(square));
}

// The Hamilton product in 8 multiplications (Howell and Lafon, 1975):
//   p q = unmix(mix_left(p) * mix_right(q)), multiplying lane by lane.
// unmix is linear, so a sum of products needs it only once.
template <int L>
struct Mixed {
  Pack<L> plain, sums;
};

template <int L>
CAFFE_INLINE Pack<L> hadamard(Pack<L> q) {
  const Pack<L> signs = Pack<L>::repeat(1, -1, 1, -1);
  const Pack<L> pairs = swizzle<0, 0, 2, 2>(q) + swizzle<1, 1, 3, 3>(q) * signs;
  return swizzle<0, 0, 1, 1>(pairs) + swizzle<2, 2, 3, 3>(pairs) * signs;
}

template <int L>
CAFFE_INLINE Mixed<L> mix_left(Pack<L> q) {
  return {swizzle<0, 3, 1, 2>(q), hadamard(q)};
}

template <int L>
CAFFE_INLINE Mixed<L> mix_right(Pack<L> q) {
  return {swizzle<0, 2, 3, 1>(q), hadamard(q)};
}

template <int L>
CAFFE_INLINE Pack<L> unmix(Mixed<L> products) {
  return products.plain * conjugate(Pack<L>::all(2)) -
         hadamard(products.sums) * conjugate(Pack<L>::all(0.25f));
}

}  // namespace caffe
