// Winograd's minimal filtering along the rows of an image.
//
// A strip of 9 - taps adjacent outputs reads 8 inputs, and takes 8 products instead of one for each
// output and tap. Taps and outputs are coefficients of polynomials, which are multiplied by way of
// their values at the points 0, 1, -1, 2, -2, 1/2, -1/2 and infinity. With V for evaluating there:
//
//   outputs       = V'(V taps * spread inputs)
//   tap gradients = V'(V output gradients * spread inputs)
//
// V' is linear, so a sum over channels and rows needs it only once. One axis halves the work, and
// keeps the relative error near 1e-6.
#pragma once

#include <bit>

#include "caffe/kernel/quaternion.hpp"
#include "caffe/kernel/window.hpp"

namespace caffe::cpu {

inline constexpr int kPoints = 8;

// With one tap there are no strips: each pixel is multiplied as it is.
struct Winograd {
  Index taps = 1;
  Index sources = 0, targets = 0;  // pixels in a row
  Index pad = 0;                   // how far before its first target a strip's sources begin

  static CAFFE_INLINE Winograd along(const Window& window) {
    const Axis& axis = window.axes[2];
    return {axis.kernel, window.source_size(2), window.target_size(2),
            window.transposed ? axis.kernel - 1 - axis.pad : axis.pad};
  }

  CAFFE_INLINE bool used() const { return taps > 1; }
  CAFFE_INLINE int points() const { return used() ? kPoints : 1; }
  CAFFE_INLINE Index width() const { return points() + 1 - taps; }
  CAFFE_INLINE Index count() const { return ceil_div(targets, width()); }
  // A row of sources with the zeros that the strips reach on both sides.
  CAFFE_INLINE Index bordered() const { return used() ? max(pad, 0) * 2 + sources + kPoints : 0; }

  // The window of each point's product, in which a strip is one pixel.
  CAFFE_INLINE Window applied_to(Window window) const {
    if (used()) window.axes[2] = {count(), count()};
    return window;
  }
};

template <int L>
using Strip = Array<Pack<L>, kPoints>;

// Values 1 + 2j and 2 + 2j are those at plus and minus the j-th root.
CAFFE_INLINE constexpr float root_power(int j, int exponent) {
  const float root = j == 0 ? 1 : j == 1 ? 2 : 0.5f;
  float power = 1;
  for (int i = 0; i < exponent; ++i) power *= root;
  return power;
}

// V, of the polynomial with coefficient(0) .. coefficient(count - 1).
template <int L, class Coefficient>
CAFFE_INLINE Strip<L> evaluate(Index count, Coefficient coefficient) {
  const Pack<L> first = coefficient(0);
  Pack<L> last = coefficient(1);
  Pack<L> even[3] = {first, first, first}, odd[3] = {last, last * 2.f, last * 0.5f};
  CAFFE_UNROLL
  for (int k = 2; k < kPoints - 1; ++k) {
    if (k >= count) break;
    last = coefficient(k);
    Pack<L>* const part = k % 2 ? odd : even;
    CAFFE_UNROLL
    for (int j = 0; j < 3; ++j) part[j] = part[j] + last * root_power(j, k);
  }
  return {first,
          even[0] + odd[0],
          even[0] - odd[0],
          even[1] + odd[1],
          even[1] - odd[1],
          even[2] + odd[2],
          even[2] - odd[2],
          last};
}

// V': calls take(k, result) for k below `count`.
template <int L, class Take>
CAFFE_INLINE void sum_powers(const Strip<L>& values, Index count, Take take) {
  const Pack<L> even[3] = {values[1] + values[2], values[3] + values[4], values[5] + values[6]};
  const Pack<L> odd[3] = {values[1] - values[2], values[3] - values[4], values[5] - values[6]};
  CAFFE_UNROLL
  for (int k = 0; k < kPoints - 1; ++k) {
    const Pack<L>* const part = k % 2 ? odd : even;
    const Pack<L> total = part[0] + part[1] * root_power(1, k) + part[2] * root_power(2, k);
    if (k == count - 1) return take(k, total + values[7]);
    take(k, k == 0 ? total + values[0] : total);
  }
}

template <int Distance>
constexpr int opposite_lane(int lane) {
  return lane ^ Distance;
}

template <int L, int Distance = L / 2>
CAFFE_INLINE bool any_negative(Pack<L> p) {
  using Bits = typename Pack<L>::Bits;
  const Bits either = Bits(p.lanes) | Bits(shuffle<opposite_lane<Distance>>(p, p).lanes);
  if constexpr (Distance == 1)
    return either[0] < 0;
  else
    return any_negative<L, Distance / 2>({typename Pack<L>::Floats(either)});
}

// The same with exact zeros. Where a result's inputs are all zero, only the rounding of its
// neighbours is left of it, and would open a gate that has to stay shut. That hits all channels at
// once, so only whole quads below the rounding become zero: a lone small value is real, and its
// sign matters.
template <int L>
CAFFE_INLINE void sum_outputs(const Strip<L>& values, Index count, Strip<L>& results) {
  constexpr float kRelative = 0x1p-18f;
  const auto size = [&](int a, int b) { return magnitude(values[a]) + magnitude(values[b]); };
  const Pack<L> rounding =
      (size(0, 7) + size(1, 2) + size(5, 6) + size(3, 4) * float(1 << (count - 1))) * kRelative;
  Pack<L> least = rounding;
  sum_powers(values, count, [&](int k, Pack<L> sums) {
    results[k] = sums;
    const auto own = magnitude(sums).lanes;
    least.lanes = own < least.lanes ? own : least.lanes;
  });
  if (!any_negative(least - rounding)) [[likely]]
    return;
  for (Index k = 0; k < count; ++k) {
    const Pack<L> excess = dot(magnitude(results[k]) - rounding, Pack<L>::all(1));
    results[k] = where_negative(excess, results[k] * 0.f, results[k]);  // NaN stays NaN
  }
}

// The transpose of interpolation: each result has the coefficients of its point's Lagrange
// polynomial.
template <int L>
CAFFE_INLINE Strip<L> spread(const Strip<L>& x) {
  Strip<L> result;
  result[0] = x[0] - x[6] + (x[4] - x[2]) * 5.25f;
  result[7] = x[7] - x[1] + (x[3] - x[5]) * 5.25f;
  CAFFE_UNROLL
  for (int j = 0; j < 3; ++j) {
    // t (t + root) (t^2 - a) (t^2 - b), where a and b are the squares of the other roots.
    const float root = root_power(j, 1), square = root * root;
    const float a = root_power((j + 1) % 3, 2), b = root_power((j + 2) % 3, 2);
    const float scale = 1 / (2 * square * (square - a) * (square - b));
    const auto weigh = [&](int first, float factor) {
      return x[first] * (factor * a * b) - x[first + 2] * (factor * (a + b)) +
             x[first + 4] * factor;
    };
    const Pack<L> even = weigh(2, scale), odd = weigh(1, scale * root);
    result[1 + 2 * j] = even + odd;
    result[2 + 2 * j] = even - odd;
  }
  return result;
}

}  // namespace caffe::cpu
