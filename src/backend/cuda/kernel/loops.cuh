// The GPU side of the loops in caffe/kernel/loops.hpp.
#pragma once

#include "backend/cuda/kernel/instructions.cuh"
#include "caffe/kernel/loops.hpp"

namespace caffe::cuda {

CAFFE_INLINE Index thread_index(unsigned block) {
  __builtin_assume(threadIdx.x < kGpuBlockThreads);
  const Index index = Index(block) * kGpuBlockThreads + threadIdx.x;
  __builtin_assume(index >= 0);
  return index;
}

// Neighbouring lanes of one warp.
template <int Size>
struct Lanes {
  static constexpr int size = Size;
  int rank = threadIdx.x % Size;

  template <class Combine>
  CAFFE_INLINE float reduce(float value, Combine combine) const {
    const unsigned members = (~0u >> (32 - Size)) << (threadIdx.x % 32 - rank);
    CAFFE_UNROLL
    for (int distance = Size / 2; distance > 0; distance /= 2) {
      value = combine(value, __shfl_xor_sync(members, value, distance));
    }
    return value;
  }
  CAFFE_INLINE float sum(float value) const {
    return reduce(value, [](float a, float b) { return a + b; });
  }
  CAFFE_INLINE float max(float value) const {
    return reduce(value, [](float a, float b) { return fmaxf(a, b); });
  }
};

template <int TeamSize, class F>
CAFFE_INLINE void map(const Map<F>& loop, unsigned block) {
  const Extent& extent = loop.extent;
  const Index call = quotient(thread_index(block), TeamSize);
  if (call >= extent.count()) return;
  const Index row = quotient(call, extent.inner), outer = quotient(row, extent.middle);
  loop.call(outer, row - outer * extent.middle, call - row * extent.inner, Lanes<TeamSize>{});
}

template <bool ChannelsFirst, class F>
CAFFE_INLINE void map_channels(const ChannelMap<F>& loop, unsigned block) {
  const Sites& sites = loop.sites;
  const Index quads = ceil_div(sites.channels, 4), pixels = sites.height * sites.width;
  const Index call = thread_index(block), item = quotient(call, quads * pixels);
  if (item >= sites.items) return;
  const Index quad = modulo(ChannelsFirst ? call : quotient(call, pixels), quads);
  const Index pixel = modulo(ChannelsFirst ? quotient(call, quads) : call, pixels);
  loop.functor.template at<4>(item, quotient(pixel, sites.width), modulo(pixel, sites.width),
                              4 * quad);
}

}  // namespace caffe::cuda
