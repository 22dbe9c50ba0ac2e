// Strided views that let one kernel serve both Caffe's layout and channels-last.
#pragma once

#include "caffe/kernel/rectifier.hpp"

namespace caffe {

// Out of line, or its addresses would crowd the registers of loops that never take this path.
template <int Count>
static __attribute__((noinline)) void copy_strided(const float* from, Index from_stride, float* to,
                                                   Index to_stride) {
  for (int i = 0; i < Count; ++i) to[i * to_stride] = from[i * from_stride];
}

// A blob seen as items x channels x pixels.
template <class T>
struct Tensor {
  T* data = nullptr;
  Index channels = 0, item_stride = 0, channel_stride = 0, pixel_stride = 0;

  CAFFE_INLINE Role role_of(int field) const {
    if (field == 2 && item_stride != 0) return has_aligned_quads() ? Role::kQuads : Role::kSize;
    return field == 3 && item_stride != 0 && channel_stride != 1 ? Role::kSize : Role::kFixed;
  }

  CAFFE_INLINE bool has_aligned_quads() const {
    return channel_stride == 1 && (channels | item_stride | pixel_stride) % 4 == 0;
  }

  CAFFE_INLINE Tensor<const T> readonly() const {
    return {data, channels, item_stride, channel_stride, pixel_stride};
  }

  // One of several equal groups of channels.
  CAFFE_INLINE Tensor group(Index index, Index size) const {
    return {data + index * size * channel_stride, size, item_stride, channel_stride, pixel_stride};
  }

  CAFFE_INLINE Index offset(Index item, Index pixel, Index channel) const {
    return item * item_stride + pixel * pixel_stride + channel * channel_stride;
  }

  // L channels starting at `channel`, which lies at `offset`. Those past the last read as zero.
  template <int L>
  CAFFE_INLINE Pack<L> load_at(Index offset, Index channel) const {
    if (contiguous<L>(channel)) return Pack<L>::load(data + offset);
    Pack<L> values{};
    if constexpr (L > 4) {
      float copy[L];
      copy_strided<L>(data + offset, channel_stride, copy, 1);
      values = Pack<L>::load(copy);
    } else {
      CAFFE_UNROLL
      for (int i = 0; i < L; ++i) {
        if (exists(channel, i)) values.lanes[i] = data[offset + i * channel_stride];
      }
    }
    return values;
  }

  template <int L>
  CAFFE_INLINE Pack<L> load(Index item, Index pixel, Index channel) const {
    return load_at<L>(offset(item, pixel, channel), channel);
  }

  template <int L>
  CAFFE_INLINE void store(Index item, Index pixel, Index channel, Pack<L> values) const {
    T* const to = data + offset(item, pixel, channel);
    if (contiguous<L>(channel)) return values.store(to);
    if constexpr (L > 4) {
      float copy[L];
      values.store(copy);
      copy_strided<L>(copy, 1, to, channel_stride);
    } else {
      CAFFE_UNROLL
      for (int i = 0; i < L; ++i) {
        if (exists(channel, i)) to[i * channel_stride] = values.lanes[i];
      }
    }
  }

 private:
  // Only a quad may overhang the last channel.
  CAFFE_INLINE bool exists(Index channel, int lane) const {
    return channels % 4 == 0 || (lane < channels && channel + lane < channels);
  }

  template <int L>
  CAFFE_INLINE bool contiguous([[maybe_unused]] Index channel) const {
#ifdef CAFFE_DEVICE_CODE
    return has_aligned_quads();
#else
    return channel_stride == 1 && (L > 4 || channel + L <= channels);
#endif
  }
};

using Input = Tensor<const float>;

// The top bytes of a rectifier's outputs, channels-last and padded to whole quads. That is all
// that its gradient needs, in a quarter of the memory.
using Signs = Tensor<unsigned char>;

// Where a kernel puts its results, through any sum and activation that the plan fused into it.
struct Epilogue {
  Tensor<float> tensor;
  Rectifier rectifier = {};
  Signs signs = {};  // if given, written along with the results

  // One of these is given when the results are gradients, to gate them.
  Input gating_outputs = {};
  Tensor<const unsigned char> gating_signs = {};

  Input addend = {};  // if given, added first

  CAFFE_INLINE Epilogue group(Index index, Index size) const {
    return {tensor.group(index, size),       rectifier,
            signs.group(index, size),        gating_outputs.group(index, size),
            gating_signs.group(index, size), addend.group(index, size)};
  }

  template <int L>
  CAFFE_INLINE void store(Index item, Index pixel, Index channel, Pack<L> values) const {
    if (addend.item_stride) values = values + addend.load<L>(item, pixel, channel);
    if (gating_signs.item_stride) {
      const Index offset = gating_signs.offset(item, pixel, channel);
      values = rectifier.gate(values, load_top_bytes<L>(gating_signs.data + offset));
    } else if (gating_outputs.item_stride) {
      values = rectifier.gate(values, gating_outputs.load<L>(item, pixel, channel));
    } else {
      values = rectifier.apply(values);
    }
    tensor.store(item, pixel, channel, values);
    if (signs.item_stride) store_top_bytes(values, signs.data + signs.offset(item, pixel, channel));
  }
};

// A parameter's gradient. The first contribution of an iteration overwrites it.
struct Accumulator {
  float* data = nullptr;
  bool overwrite = false;

  CAFFE_INLINE void add(Index i, float value) const {
    data[i] = overwrite ? value : data[i] + value;
  }
};

}  // namespace caffe
