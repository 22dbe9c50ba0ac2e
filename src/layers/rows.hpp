// What a team makes of term(0) ... term(length - 1), in a fixed order.
#pragma once

#include "caffe/kernel/portable.hpp"

namespace caffe {

// A member's own share. A CPU keeps a result for each of several lanes, since the compiler may not
// reorder a sum in order to use vectors.
template <class Team, class Term, class Combine>
CAFFE_INLINE float fold_row([[maybe_unused]] Team team, Index length, float neutral, Term term,
                            Combine combine) {
  float result = neutral;
  Index first = 0;
#ifndef CAFFE_DEVICE_CODE
  constexpr int kLanes = 16;
  if (length >= kLanes) {
    float lanes[kLanes];
    for (float& lane : lanes) lane = neutral;
    for (; first + kLanes <= length; first += kLanes) {
      _Pragma("GCC unroll 1") for (int i = 0; i < kLanes; ++i) lanes[i] =
          combine(lanes[i], term(first + i));
    }
    CAFFE_UNROLL
    for (int i = 0; i < 4; ++i) {
      result = combine(
          result, combine(combine(lanes[i], lanes[i + 8]), combine(lanes[i + 4], lanes[i + 12])));
    }
  }
#endif
  for (Index i = first + team.rank; i < length; i += team.size) result = combine(result, term(i));
  return result;
}

template <class Team, class Term>
CAFFE_INLINE float row_sum(Team team, Index length, Term term) {
  return team.sum(fold_row(team, length, 0, term, [](float a, float b) { return a + b; }));
}

template <class Team, class Term>
CAFFE_INLINE float row_mean(Team team, Index length, Term term) {
  return row_sum(team, length, term) / float(length);
}

inline constexpr float kLowestFloat = -3.4028234e38f;

template <class Team, class Term>
CAFFE_INLINE float row_max(Team team, Index length, Term term) {
  return team.max(
      fold_row(team, length, kLowestFloat, term, [](float a, float b) { return max(a, b); }));
}

}  // namespace caffe
