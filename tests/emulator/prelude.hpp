// Lets a host compiler read the sources that are meant for NVRTC.
#pragma once

#include <math.h>

#include "emulator.hpp"

#define __CUDACC_RTC__
#define __device__
#define __global__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __builtin_assume(condition) ((condition) ? void() : __builtin_trap())
#define threadIdx emulator::current().thread
#define blockIdx emulator::current().block
#define __syncthreads emulator::sync_block
#define __expf expf
#define __ldg(address) (*(address))
#define __float_as_int(value) __builtin_bit_cast(int, float(value))
#define __float_as_uint(value) __builtin_bit_cast(unsigned, float(value))
#define __int_as_float(value) __builtin_bit_cast(float, int(value))
#define __uint_as_float(value) __builtin_bit_cast(float, unsigned(value))

// Called by -fsanitize=alignment. A CPU would let most such accesses pass.
extern "C" void __ubsan_handle_type_mismatch_v1_abort(void*, void*) {
  emulator::report(emulator::Fault::kMisaligned);
  __builtin_trap();
}

struct alignas(16) float4 {
  float x, y, z, w;
};

inline unsigned __byte_perm(unsigned low, unsigned high, unsigned selectors) {
  const unsigned long bytes = (unsigned long)high << 32 | low;
  unsigned result = 0;
  for (int i = 0; i < 4; ++i) result |= (bytes >> 8 * (selectors >> 4 * i & 7) & 0xff) << 8 * i;
  return result;
}

template <class T>
T __shfl_sync(unsigned mask, T value, unsigned lane, unsigned width = 32) {
  const unsigned source = threadIdx.x % 32 / width * width + lane % width;
  return __builtin_bit_cast(
      T, emulator::exchange(mask, {__builtin_bit_cast(float, value)})[source][0]);
}

template <class T>
T __shfl_xor_sync(unsigned mask, T value, unsigned distance) {
  return __shfl_sync(mask, value, threadIdx.x ^ distance);
}
