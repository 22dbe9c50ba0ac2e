// Moves values between our interleaved channels and the r|i|j|k blocks of other libraries.
#pragma once

#include "caffe/kernel/tensor.hpp"

namespace caffe {

// Items x channels x pixels, with a block for each component of the numbers. Quaternions have four
// pointers, since theirs may be separate arrays. Other numbers have `r` and `block_stride`.
template <class T>
struct Blocks {
  T *r, *i, *j, *k;
  Index components;
  float vector_sign;  // -1 if the quaternions are the conjugates of ours
  Index item_stride, block_stride, number_stride, pixel_stride;

  CAFFE_INLINE Role role_of(int field) const { return field < 6 ? Role::kFixed : Role::kSize; }

  // The first pixel of what is our channel c.
  CAFFE_INLINE T* channel(Index item, Index c) const {
    if (components == 4) {
      T* const block = c & 2 ? (c & 1 ? k : j) : (c & 1 ? i : r);
      return block + item * item_stride + (c >> 2) * number_stride;
    }
    return r + item * item_stride + modulo(c, components) * block_stride +
           quotient(c, components) * number_stride;
  }

  CAFFE_INLINE float sign(Index c) const { return c & 3 ? vector_sign : 1; }
};

#ifndef CAFFE_DEVICE_CODE

class Recorder;

// Each copies from the side that is const.
void move_blocks(Recorder& recorder, Index items, Index pixels, Blocks<const float> theirs,
                 Tensor<float> ours);
void move_blocks(Recorder& recorder, Index items, Index pixels, Blocks<float> theirs, Input ours);

#endif

}  // namespace caffe
