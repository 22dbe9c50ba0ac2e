// The activations that the plan can fold into a neighbouring kernel.
#pragma once

#include "caffe/kernel/quaternion.hpp"

namespace caffe {

template <int L>
CAFFE_INLINE Pack<L> leaked(Pack<L> x, Pack<L> slope) {
  return where_negative(x, x * slope + 0.f, x);
}

struct Rectifier {
  enum Kind { kNone, kEachComponent, kWholeQuaternion };
  Kind kind = kNone;
  float negative_slope = 0;
  float ceiling = 0;  // of each component, if it is positive

  CAFFE_INLINE Role role_of(int) const { return Role::kFixed; }

  template <int L>
  CAFFE_INLINE Pack<L> apply(Pack<L> x) const {
    if (kind == kEachComponent) {
      x = leaked(x, Pack<L>::all(negative_slope));
      return ceiling > 0 ? where_negative(Pack<L>::all(ceiling) - x, x * 0.f + ceiling, x) : x;
    }
    if (kind == kNone) return x;
    // A blocked quaternion gets -0 as its real part and a passed one never does, so the output
    // alone tells the backward pass which is which. Multiplying keeps a NaN visible.
    const Pack<L> q = x + 0.f;
    return where_negative(real_part(q), q * 0.f + Pack<L>::repeat(-0.f, 0, 0, 0), q);
  }

  // The output can stand in for the input below unless the slope flips signs.
  CAFFE_INLINE bool output_shows_gate() const { return negative_slope >= 0; }

  template <int L>
  CAFFE_INLINE Pack<L> gate(Pack<L> gradient, Pack<L> output) const {
    if (kind == kWholeQuaternion) return where_negative(real_part(output), Pack<L>{}, gradient);
    if (ceiling > 0) gradient = where_negative(output - ceiling, gradient, Pack<L>{});
    return where_negative(Pack<L>{} - output, gradient, gradient * negative_slope);
  }
};

}  // namespace caffe
