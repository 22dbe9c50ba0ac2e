// Non-maximum suppression of several lists of boxes at once, such as one for each image and class.
//
// A Source has size(list), score(list, index) and box(list, index). A box is asked for only if its
// score has passed the threshold and the cut. Within a step, no member of a team reads what another
// has written.
#pragma once

#include "caffe/layer.hpp"

namespace caffe {

inline constexpr float kLowestScore = -3.402823466e38f;

struct Corners {
  float left, top, right, bottom;
};

struct Candidate {
  float score;
  int index;

  CAFFE_INLINE bool precedes(Candidate other) const {
    return (score > other.score) | ((score == other.score) & (index < other.index));
  }
};

template <class T>
struct CandidateLists {
  Index room;  // in each
  T* items;
  CAFFE_INLINE T* operator[](Index list) const { return items + list * room; }
};

// The boxes that each list keeps, best first. Each of their numbers is a row, for vector loads.
template <class T>
struct KeptBoxes {
  enum Row { kLeft, kTop, kRight, kBottom, kScore, kRows };
  Index room;
  T* values;

  CAFFE_INLINE T& at(Index list, int row, Index i) const {
    return values[(list * kRows + row) * room + i];
  }
  CAFFE_INLINE Corners box(Index list, Index i) const {
    return {at(list, kLeft, i), at(list, kTop, i), at(list, kRight, i), at(list, kBottom, i)};
  }
  CAFFE_INLINE float score(Index list, Index i) const { return at(list, kScore, i); }
  CAFFE_INLINE void copy_corners(Index list, Index i, float* to) const {
    CAFFE_UNROLL
    for (int row = kLeft; row <= kBottom; ++row) to[row] = at(list, row, i);
  }
  CAFFE_INLINE void store(Index list, Index i, Corners box, float score) const {
    at(list, kLeft, i) = box.left, at(list, kTop, i) = box.top;
    at(list, kRight, i) = box.right, at(list, kBottom, i) = box.bottom;
    at(list, kScore, i) = score;
  }
};

struct OverlapRule {
  float threshold;
  float eta;     // each kept box multiplies a threshold above 0.5 by this
  float margin;  // added to each side: 1 if the corners are pixels that belong to the box

  CAFFE_INLINE float area(Corners box) const {
    return max(box.right - box.left + margin, 0.f) * max(box.bottom - box.top + margin, 0.f);
  }
  // Intersection over union.
  CAFFE_INLINE float overlap(Corners a, Corners b) const {
    const float shared = area(
        {max(a.left, b.left), max(a.top, b.top), min(a.right, b.right), min(a.bottom, b.bottom)});
    return shared > 0 ? shared / (area(a) + area(b) - shared) : 0;
  }
};

template <class Source>
struct CollectCandidates {
  CAFFE_KERNEL;
  Source source;
  float threshold;
  CandidateLists<Candidate> lists;
  int* counts;

  template <class Team>
  CAFFE_INLINE void operator()(Index list, Team team) const {
    const Index size = source.size(list);
    int next = 0;
    if constexpr (Team::size > 1) {  // each member starts after the candidates of those before it
      int own = 0;
      for (Index i = team.rank; i < size; i += team.size) own += source.score(list, i) > threshold;
      for (int member = 0; member + 1 < team.size; ++member)
        next += int(team.sum(team.rank == member ? float(own) : 0)) * (team.rank > member);
    }
    for (Index i = team.rank; i < size; i += team.size) {
      const float score = source.score(list, i);
      if (score > threshold) lists[list][next++] = {score, int(i)};
    }
    if (team.rank == team.size - 1) counts[list] = next;
  }
};

// How a GPU sorts: each candidate counts those that precede it.
struct RankCandidates {
  CAFFE_KERNEL;
  const int* counts;
  CandidateLists<const Candidate> lists;
  CandidateLists<Candidate> best;

  CAFFE_INLINE void operator()(Index, Index list, Index i) const {
    const int count = counts[list];
    if (i >= count) return;
    const Candidate own = lists[list][i];
    int rank = 0;
    for (int other = 0; other < count; ++other) rank += lists[list][other].precedes(own);
    if (rank < best.room) best[list][rank] = own;
  }
};

template <class Source>
struct SuppressOverlaps {
  CAFFE_KERNEL;
  Source source;
  OverlapRule rule;
  const int* counts;
  CandidateLists<const Candidate> best;
  KeptBoxes<float> kept;
  int* kept_counts;

  template <class Team>
  CAFFE_INLINE void operator()(Index list, Team team) const {
    const Index count = min(best.room, counts[list]);
    float threshold = rule.threshold;
    Index size = 0;
    for (Index i = 0; i < count && size < kept.room; ++i) {
      const Candidate candidate = best[list][i];
      const Corners box = source.box(list, candidate.index);
      int overlaps = 0;
      for (Index k = team.rank; k < size; k += team.size)
        overlaps += rule.overlap(box, kept.box(list, k)) > threshold;
      if (team.max(float(overlaps)) > 0) continue;
      if (size % team.size == team.rank) kept.store(list, size, box, candidate.score);
      ++size;
      if (threshold > 0.5f) threshold *= rule.eta;
    }
    if (team.rank == 0) kept_counts[list] = int(size);
  }
};

}  // namespace caffe

#ifndef CAFFE_DEVICE_CODE

#include <algorithm>

namespace caffe {

// How the CPU sorts. It reorders the lists.
struct SortCandidates {
  const int* counts;
  CandidateLists<Candidate> lists, best;

  void operator()(Index list) const { sort(lists[list], counts[list], best[list], best.room); }

  // Out of line, or it would be compiled again for each instruction set.
  static __attribute__((noinline)) void sort(Candidate* from, Index count, Candidate* to,
                                             Index room) {
    const auto precedes = [](Candidate a, Candidate b) { return a.precedes(b); };
    Candidate* const end = from + min(count, room);
    std::nth_element(from, end, from + count, precedes);
    std::sort(to, std::copy(from, end, to), precedes);
  }
};

struct Suppression {
  Index lists, length;
  float score_threshold;
  Index most_considered, most_kept;  // of each list; neither is above its length
  OverlapRule rule;

  struct Result {
    KeptBoxes<const float> boxes;
    const int* counts;
  };

  template <class Source>
  Result record(Recorder& recorder, const Source& source) const {
    Candidate *const all = recorder.scratch<Candidate>(lists * length),
                     *const best = recorder.scratch<Candidate>(lists * max(most_considered, 1));
    int *const counts = recorder.scratch<int>(lists), *const kept_counts =
                                                          recorder.scratch<int>(lists);
    float* const kept = recorder.scratch(lists * KeptBoxes<float>::kRows * max(most_kept, 1));
    recorder.map(lists, CollectCandidates<Source>{source, score_threshold, {length, all}, counts},
                 length);
    if (recorder.backend()->is_gpu()) {
      recorder.map(Extent{1, lists, length},
                   RankCandidates{counts, {length, all}, {most_considered, best}});
    } else {
      recorder.map(lists, SortCandidates{counts, {length, all}, {most_considered, best}}, 1,
                   16 * most_considered);
    }
    recorder.map(lists,
                 SuppressOverlaps<Source>{
                     source, rule, counts, {most_considered, best}, {most_kept, kept}, kept_counts},
                 max(most_kept, 1), 64 * most_considered);
    return {{most_kept, kept}, kept_counts};
  }
};

inline void require_few_boxes(Index count) {
  require(count > 0 && count <= 1 << 24, "there must be 1 to 2^24 boxes to choose from, not ",
          count);
}

}  // namespace caffe

#endif
