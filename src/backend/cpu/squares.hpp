// Winograd's method over both axes of a 3 x 3 kernel, for a square of 2 x 2 or 4 x 4 outputs.
//
// It is the method of winograd.hpp at the points 0, 1, -1 and infinity, with 2 and -2 for the
// larger square, applied along one axis and then the other. The interpolation's divisors go with
// the weights, which are transformed only once.
#pragma once

#include "caffe/kernel/pack.hpp"

namespace caffe::cpu {

template <int Side, int L>
using Points = Array<Pack<L>, Side + 2>;

template <int Side, int L>
CAFFE_INLINE Points<Side, L> taps_at_points(const Array<Pack<L>, 3>& w) {
  const Pack<L> ends = w[0] + w[2];
  if constexpr (Side == 2) {
    return {w[0], (ends + w[1]) * 0.5f, (ends - w[1]) * 0.5f, w[2]};
  } else {
    const Pack<L> even = w[0] * (1.f / 24) + w[2] * (1.f / 6), odd = w[1] * (1.f / 12);
    return {w[0] * 0.25f,
            (ends + w[1]) * (-1.f / 6),
            (ends - w[1]) * (-1.f / 6),
            even + odd,
            even - odd,
            w[2]};
  }
}

template <int Side, int L>
CAFFE_INLINE Points<Side, L> inputs_at_points(const Points<Side, L>& x) {
  if constexpr (Side == 2) {
    return {x[0] - x[2], x[1] + x[2], x[2] - x[1], x[3] - x[1]};
  } else {
    const Pack<L> a = x[4] - x[2] * 4.f, b = x[3] - x[1] * 4.f, c = x[4] - x[2], d = x[3] - x[1];
    return {(x[0] - x[2]) * 4.f + c, a + b, a - b, c + d * 2.f, c - d * 2.f, x[5] - x[3] - d * 4.f};
  }
}

template <int Side, int L>
CAFFE_INLINE Array<Pack<L>, Side> outputs_from_points(const Points<Side, L>& m) {
  const Pack<L> even = m[1] + m[2], odd = m[1] - m[2];
  if constexpr (Side == 2) {
    return {m[0] + even, odd + m[3]};
  } else {
    const Pack<L> far_even = m[3] + m[4], far_odd = m[3] - m[4];
    return {m[0] + even + far_even, odd + far_odd * 2.f, even + far_even * 4.f,
            odd + far_odd * 8.f + m[5]};
  }
}

// Transforms each column of get(row, column), and then gives take(row, values) each row of that,
// transformed too.
template <int From, int To, int L, class Get, class Transform, class Take>
CAFFE_INLINE void along_both_axes(Get get, Transform transform, Take take) {
  Array<Array<Pack<L>, To>, From> columns;
  Array<Pack<L>, From> line;
  CAFFE_UNROLL
  for (int column = 0; column < From; ++column) {
    CAFFE_UNROLL
    for (int row = 0; row < From; ++row) line[row] = get(row, column);
    columns[column] = transform(line);
  }
  for (int row = 0; row < To; ++row) {
    CAFFE_UNROLL
    for (int column = 0; column < From; ++column) line[column] = columns[column][row];
    take(row, transform(line));
  }
}

}  // namespace caffe::cpu
