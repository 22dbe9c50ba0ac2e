// Stands in for src/backend/cuda/kernel/instructions.cuh, following the PTX manual.
#pragma once

#include "caffe/kernel/portable.hpp"

namespace caffe::cuda {

inline unsigned begin_stage() { return blockIdx.x; }

template <class T>
T* shared_memory() {
  return static_cast<T*>(emulator::current().shared_memory);
}

#if __CUDA_ARCH__ >= 800

inline void mma_tf32(Array<float, 4>& c, Array<float, 4> a, Array<float, 2> b) {
  const auto cut = [](float value) { return __uint_as_float(__float_as_uint(value) & ~0x1fffu); };
  const emulator::Words* const lanes =
      emulator::exchange(~0u, {cut(a[0]), cut(a[1]), cut(a[2]), cut(a[3]), cut(b[0]), cut(b[1])});
  const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
  for (int i = 0; i < 4; ++i) {
    for (int k = 0; k < 8; ++k) {
      c[i] +=
          lanes[4 * g + k % 4][k / 4 * 2 + i / 2] * lanes[4 * (2 * t + i % 2) + k % 4][4 + k / 4];
    }
  }
}

// A copy ruins its destination at once, and arrives as late as it may.
struct Copies {
  struct {
    float4 *to, value;
    unsigned group;
  } queue[64];
  unsigned first, end, group;
};
inline Copies copies[256];

inline void start_copy(void* to, const void* from, bool exists) {
  Copies& own = copies[threadIdx.x];
  const float4 value = *static_cast<const float4*>(from);
  own.queue[own.end++ % 64] = {static_cast<float4*>(to), exists ? value : float4{}, own.group};
  *static_cast<float4*>(to) = {NAN, NAN, NAN, NAN};
}

inline void close_copy_group() { ++copies[threadIdx.x].group; }

template <int Pending>
void wait_for_copies() {
  Copies& own = copies[threadIdx.x];
  for (; own.first != own.end && own.queue[own.first % 64].group + Pending < own.group;
       ++own.first) {
    *own.queue[own.first % 64].to = own.queue[own.first % 64].value;
  }
}

#endif

}  // namespace caffe::cuda
