// The CPU side of the loops in kernel/loops.hpp, compiled once for each instruction set.
#pragma once

#include "caffe/detail/contiguous.hpp"
#include "caffe/detail/cpu_workgroup.hpp"
#include "caffe/kernel/loops.hpp"

namespace caffe::cpu {

enum class InstructionSet { kBaseline, kAvx2, kAvx512 };

// The best that the processor has, unless CAFFE_CPU names a lesser one.
InstructionSet instruction_set();

// Runs units begin .. end - 1 of a step.
using Task = void (*)(const void* functor, Index begin, Index end);

struct Solo {
  static constexpr int rank = 0, size = 1;
  CAFFE_INLINE float sum(float value) const { return value; }
  CAFFE_INLINE float max(float value) const { return value; }
};

// A unit is one call.
template <int L, class F>
CAFFE_INLINE void loop(const Map<F>& map, Index begin, Index end) {
  const Extent& extent = map.extent;
  Index k = begin % extent.inner, j = begin / extent.inner % extent.middle;
  for (Index i = begin / extent.inner / extent.middle; begin < end; k = 0) {
    const Index stop = min(extent.inner, k + end - begin);
    begin += stop - k;
    for (; k < stop; ++k) map.call(i, j, k, Solo{});
    if (++j == extent.middle) j = 0, ++i;
  }
}

// A unit is one row of pixels.
template <int L, class F>
CAFFE_INLINE void loop_rows(const ChannelMap<F>& map, Index begin, Index end) {
  const Sites& sites = map.sites;
  for (Index row = begin; row < end; ++row) {
    const Index item = quotient(row, sites.height), y = row - item * sites.height;
    for (Index x = 0; x < sites.width; ++x) {
      each_pack<L>(sites.channels,
                   [&]<int Width>(Index c) { map.functor.template at<Width>(item, y, x, c); });
    }
  }
}

template <int L, class F>
CAFFE_INLINE void loop(const ChannelMap<F>& map, Index begin, Index end) {
  has_contiguous_channels(map) ? loop_rows<L>(known_contiguous(map), begin, end)
                               : loop_rows<4>(map, begin, end);
}

// The functor is copied so that the compiler knows that stores cannot change it.
#define CAFFE_HOST_TASK(name, lanes, ...)                                         \
  template <class Loop>                                                           \
  __attribute__((__VA_ARGS__)) void name(const void* f, Index begin, Index end) { \
    const Loop local = *static_cast<const Loop*>(f);                              \
    loop<lanes>(local, begin, end);                                               \
  }

CAFFE_HOST_TASK(baseline_task, 4, flatten)
#ifdef __x86_64__
CAFFE_HOST_TASK(avx2_task, 8, flatten, target("avx2,fma"))
CAFFE_HOST_TASK(avx512_task, 16, flatten, target("avx512f,avx512vl,avx512dq,avx512bw,avx2,fma"))
#endif
#undef CAFFE_HOST_TASK

template <class Loop>
Task task_for([[maybe_unused]] InstructionSet set) {
#ifdef __x86_64__
  if (set == InstructionSet::kAvx512) return avx512_task<Loop>;
  if (set == InstructionSet::kAvx2) return avx2_task<Loop>;
#endif
  return baseline_task<Loop>;
}

}  // namespace caffe::cpu
