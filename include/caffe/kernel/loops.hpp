// The loops that functors run in, and the functors that every part of the engine uses.
#pragma once

#include "caffe/kernel/tensor.hpp"

namespace caffe {

inline constexpr int kGpuBlockThreads = 256;

struct Extent {
  Index outer, middle, inner;
  CAFFE_INLINE Index count() const { return outer * middle * inner; }
};

// A functor takes (i) or (outer, middle, inner), and then a team if it wants one. A team shares
// one call: its members stride through a row from team.rank by team.size and combine their
// results with team.sum and team.max. On the CPU a team has one member.
template <class F>
struct Map {
  Extent extent;
  F functor;

  template <class Team>
  CAFFE_INLINE void call(Index i, Index j, Index k, Team team) const {
    if constexpr (requires { functor(i, j, k, team); }) {
      functor(i, j, k, team);
    } else if constexpr (requires { functor(i, j, k); }) {
      functor(i, j, k);
    } else if constexpr (requires { functor(k, team); }) {
      functor(k, team);
    } else {
      functor(k);
    }
  }
};

struct Sites {
  Index items, height, width, channels;
  CAFFE_INLINE Role role_of(int field) const { return field < 3 ? Role::kSize : Role::kFixed; }
};

// The functor's at<L>(item, y, x, channel) handles L channels of one pixel.
template <class F>
struct ChannelMap {
  Sites sites;
  F functor;
};

struct Load {
  CAFFE_KERNEL;
  const float* values;
  CAFFE_INLINE float operator()(Index i) const { return values[i]; }
};

// Takes sums from Recorder::sum.
struct StoreScaled {
  CAFFE_KERNEL;
  float* to;
  float scale = 1;
  CAFFE_INLINE void operator()(Index i, float total) const { to[i] = total * scale; }
};

template <class Term, class Finish>
struct SumChunks {
  CAFFE_KERNEL;
  Index count, chunk;
  Term term;
  Finish finish;

  template <class Team>
  CAFFE_INLINE void operator()(Index row, Team team) const {
    const Index end = min((row + 1) * chunk, count);
    float total = 0;
    for (Index i = row * chunk + team.rank; i < end; i += team.size) total += term(i);
    total = team.sum(total);
    if (team.rank == 0) finish(row, total);
  }
};

struct Fill {
  CAFFE_KERNEL;
  float* to;
  float value;
  CAFFE_INLINE void operator()(Index i) const { to[i] = value; }
};

template <class T>
struct Copy {
  CAFFE_KERNEL;
  const T* from;
  T* to;
  CAFFE_INLINE void operator()(Index i) const { to[i] = from[i]; }
};

struct Add {
  CAFFE_KERNEL;
  const float *a, *b;
  float* to;
  CAFFE_INLINE void operator()(Index i) const { to[i] = a[i] + b[i]; }
};

// Copies runs of floats between arrays whose rows have different lengths.
struct CopyRows {
  CAFFE_KERNEL;
  const float* from;
  Index from_stride;
  float* to;
  Index to_stride;
  CAFFE_INLINE void operator()(Index, Index row, Index i) const {
    to[row * to_stride + i] = from[row * from_stride + i];
  }
};

}  // namespace caffe
