// How a kernel reports bad data. The host raises the error when the run ends.
#pragma once

#include "caffe/kernel/portable.hpp"

namespace caffe {

struct FaultReporter {
  static constexpr int kDiverged = 1 << 29;  // the solver's own check

  UInt64* word;  // zero, or the check's number above the bits of the offending value
  int check;

  CAFFE_INLINE void report(float value) const {
#ifdef CAFFE_DEVICE_CODE
    *word = UInt64(check) << 32 | __float_as_uint(value);
#else
    __atomic_store_n(word, UInt64(check) << 32 | __builtin_bit_cast(unsigned, value),
                     __ATOMIC_RELAXED);
#endif
  }
};

}  // namespace caffe
