// The headers in this folder are read by the host compiler and by NVRTC, which has no standard
// library.
#pragma once

#ifdef __CUDACC_RTC__
#define CAFFE_DEVICE_CODE
#define CAFFE_INLINE __device__ __forceinline__
#define CAFFE_UNROLL _Pragma("unroll")
#define CAFFE_INLINE_LAMBDA
#define CAFFE_PRAGMA(text) _Pragma(#text)
#define CAFFE_UNROLL_ON_GPU(times) CAFFE_PRAGMA(unroll times)
#else
#include <math.h>
#define CAFFE_INLINE inline __attribute__((always_inline))
#define CAFFE_UNROLL _Pragma("GCC unroll 16")
#define CAFFE_UNROLL_ON_GPU(times)
// For one so large that GCC would leave it out of line, and so build it for the baseline.
#define CAFFE_INLINE_LAMBDA __attribute__((always_inline))
#if defined(__GLIBC__) && defined(__x86_64__) && !defined(__clang__)
// glibc has vector versions of these, which it declares only under -ffast-math.
extern "C" __attribute__((simd("notinbranch"))) float expf(float) noexcept;
extern "C" __attribute__((simd("notinbranch"))) float logf(float) noexcept;
extern "C" __attribute__((simd("notinbranch"))) float powf(float, float) noexcept;
#endif
#endif

// Goes in every functor: tells NVRTC which file defines it.
#define CAFFE_KERNEL static constexpr const char* kSource = __FILE__

namespace caffe {

using Int64 = long long;
using UInt64 = unsigned long long;

// A GPU kernel whose buffers are all small computes addresses in 32 bits. Never store an Index in
// a buffer.
#ifdef CAFFE_NARROW_INDEX
using Index = int;
#else
using Index = long;
#endif

template <class T, int N>
struct Array {
  T items[N];
  CAFFE_INLINE T& operator[](int i) { return items[i]; }
  CAFFE_INLINE const T& operator[](int i) const { return items[i]; }
};

// How a GPU kernel gets a functor's Index and float fields. A struct may say with role_of(field).
enum class Role {
  kSize,   // a constant, or an argument of a kernel for any size. A struct's fields have their own
  kFixed,  // a constant, since no reshape changes it
  kQuads,  // like kSize, and known to be a multiple of 4
  kOnlySizes,  // kSize for all of a struct's fields
  kArgument,   // always an argument
};

template <class T, class U>
CAFFE_INLINE constexpr T min(T a, U b) {
  return b < a ? b : a;
}

template <class T, class U>
CAFFE_INLINE constexpr T max(T a, U b) {
  return a < b ? b : a;
}

// For memory that no step writes. A GPU may then load it ahead of earlier stores.
template <class T>
CAFFE_INLINE T read_constant(const T* address) {
#ifdef CAFFE_DEVICE_CODE
  return __ldg(address);
#else
  return *address;
#endif
}

CAFFE_INLINE constexpr Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }
CAFFE_INLINE constexpr Index round_up(Index a, Index b) { return ceil_div(a, b) * b; }

// Division of operands that are known not to be negative, which is cheaper on both devices.
CAFFE_INLINE constexpr Index quotient(Index a, Index b) {
  if constexpr (sizeof(Index) == 4) return Index(unsigned(a) / unsigned(b));
  return b == 1 ? a : b == 2 ? a >> 1 : Index(UInt64(a) / UInt64(b));
}

CAFFE_INLINE constexpr Index modulo(Index a, Index b) { return a - quotient(a, b) * b; }

}  // namespace caffe
