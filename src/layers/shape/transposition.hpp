// Copies an array with its axes in another order.
#pragma once

#include "caffe/layer.hpp"

namespace caffe {

// Writes in order. A plane is the last two axes of what is written.
struct GatherPlanes {
  CAFFE_KERNEL;
  Index rows, columns, row_stride, column_stride;
  const Int64* plane_starts;
  const float* from;
  float* to;

  CAFFE_INLINE void operator()(Index plane, Index row, Index column) const {
    to[(plane * rows + row) * columns + column] =
        from[Index(plane_starts[plane]) + row * row_stride + column * column_stride];
  }
};

}  // namespace caffe

#ifndef CAFFE_DEVICE_CODE

#include <algorithm>
#include <numeric>

namespace caffe {

// Axis a of the result is axis order[a] of an array of this shape.
struct Transposition {
  Shape shape, order;

  Shape result() const { return picked(shape, order); }
  Transposition inverse() const { return {result(), inverted(order)}; }

  // The same for arrays that are stored with their axis 1 last.
  Transposition between(bool from_channels_last, bool to_channels_last) const {
    const Shape from = stored_order(from_channels_last), to = stored_order(to_channels_last);
    return {picked(shape, from), picked(inverted(from), picked(order, to))};
  }

  void record(Recorder& recorder, const float* from, float* to) const {
    Shape sizes{1, 1}, strides{0, 0};  // of the result's axes, joined where they stay adjacent
    for (const Index axis : order) {
      const Index size = shape[axis], stride = shape.count(int(axis) + 1);
      if (size == 1) continue;
      if (strides.back() != size * stride) sizes.push_back(1), strides.push_back(0);
      sizes.back() *= size, strides.back() = stride;
    }
    if (sizes.axes() <= 3) return recorder.copy(shape.count(), from, to);

    const int rows = sizes.axes() - 2, columns = rows + 1;
    std::vector<Int64> starts{0};
    for (int a = rows - 1; a >= 0; --a) {
      const Index inner = std::ssize(starts);
      for (Index i = inner; i < inner * sizes[a]; ++i)
        starts.push_back(starts[i - inner] + strides[a]);
    }
    recorder.map(Extent{std::ssize(starts), sizes[rows], sizes[columns]},
                 GatherPlanes{sizes[rows], sizes[columns], strides[rows], strides[columns],
                              recorder.constant(starts), from, to});
  }

 private:
  static Shape picked(const Shape& values, Shape indices) {
    for (Index& index : indices) index = values[index];
    return indices;
  }

  static Shape inverted(const Shape& axes) {
    Shape places(axes.size());
    for (int a = 0; a < axes.axes(); ++a) places[axes[a]] = a;
    return places;
  }

  Shape stored_order(bool channels_last) const {
    Shape axes(shape.size());
    std::iota(axes.begin(), axes.end(), 0);
    if (channels_last && axes.size() > 2)
      std::rotate(axes.begin() + 1, axes.begin() + 2, axes.end());
    return axes;
  }
};

}  // namespace caffe

#endif
