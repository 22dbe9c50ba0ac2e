// Lets a CPU loop be compiled for tensors whose channels are adjacent, as nearly all are in a plan.
// The branches and strides of the other case would take longer than the work itself.
#pragma once

#include "caffe/detail/reflection.hpp"
#include "caffe/kernel/tensor.hpp"

namespace caffe::cpu {

template <class T, class Visit>
CAFFE_INLINE void each_tensor(T& value, Visit visit) {
  if constexpr (requires {
                  value.pixel_stride;
                  value.channel_stride;
                }) {
    visit(value);
  } else if constexpr (std::is_class_v<T>) {
    reflection::each_member(value, [&](auto& member) { each_tensor(member, visit); });
  }
}

template <class T>
CAFFE_INLINE bool has_contiguous_channels(const T& value) {
  bool result = true;
  each_tensor(value,
              [&](const auto& tensor) { result &= tensor.channel_stride == 1 || !tensor.data; });
  return result;
}

// Changes nothing, but tells the compiler.
template <class T>
CAFFE_INLINE T known_contiguous(T value) {
  each_tensor(value, [](auto& tensor) { tensor.channel_stride = 1; });
  return value;
}

}  // namespace caffe::cpu
