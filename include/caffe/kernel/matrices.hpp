// A batch of matrix products, whose operands may all change from pass to pass.
#pragma once

#include "caffe/kernel/portable.hpp"

namespace caffe {

// The batch has two axes, such as items and heads, so that a matrix can be a part of each row.
template <class T>
struct Matrices {
  T* data;
  Index outer_stride, inner_stride, row_stride, column_stride;

  CAFFE_INLINE T* at(Index outer, Index inner, Index row = 0, Index column = 0) const {
    return data + outer * outer_stride + inner * inner_stride + row * row_stride +
           column * column_stride;
  }
  CAFFE_INLINE Matrices transposed() const {
    return {data, outer_stride, inner_stride, column_stride, row_stride};
  }
  CAFFE_INLINE Matrices<const T> readonly() const {
    return {data, outer_stride, inner_stride, row_stride, column_stride};
  }
};

// c = scale a b, where a is rows x terms and b is terms x columns.
struct BatchedProduct {
  Index outer, inner, rows, columns, terms;
  Matrices<const float> a, b;
  Matrices<float> c;
  float scale = 1;
};

}  // namespace caffe
