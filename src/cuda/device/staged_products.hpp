// A convolution's products as real matrices of aligned quads, for staged.cuh to copy. Quaternion
// weights are expanded: at these sizes the tensor cores gain nothing from mixing.
//
// Each of the two operands has lines, the rows or columns of the result, and a product sums over
// terms. `address` gives a quad, or null where the operand is zero.
#pragma once

#include "cuda/device/products.hpp"

namespace caffe::cuda {

// Lines are target pixels and target channels. A term is a tap and a quad of source channels.
struct StagedCorrelation {
  Correlation product;  // with packed weights
  PackedWeights layout;
  // A strided input gradient is a job for each phase, so that no tap is wasted.
  Array<Range, kSpatialAxes> targets, taps;

  static constexpr bool kQuadsAlongTerms = true;

  struct Row {
    const float* source;
    Window::Part origin;
  };

  CAFFE_INLINE Index groups() const { return product.shape.groups; }
  CAFFE_INLINE Index parts() const { return 1; }
  CAFFE_INLINE Index rows() const { return product.shape.items * count(targets); }
  CAFFE_INLINE Index columns() const { return layout.columns; }
  CAFFE_INLINE Index terms() const { return count(taps) * layout.channels; }

  CAFFE_INLINE Row row(Index group, Index index) const {
    const Window::Part origin =
        product.shape.window.origin(at(targets, modulo(index, count(targets))));
    const Input& source = product.source;
    return {source.data + source.offset(quotient(index, count(targets)), origin.pixel,
                                        4 * group * layout.channels),
            origin};
  }

  CAFFE_INLINE const float* column(Index group, Index index) const {
    return product.weights + layout.offset(group, 0, index);
  }

  CAFFE_INLINE const float* address(const Row& row, Index term) const {
    const Window& window = product.shape.window;
    const Window::Part shift = window.shift(at(taps, quotient(term, layout.channels)));
    if (!window.connects(row.origin, shift)) return nullptr;
    return row.source + product.source.offset(0, shift.pixel, 4 * modulo(term, layout.channels));
  }

  CAFFE_INLINE const float* address(const float* column, Index term) const {
    const Index tap = product.shape.window.tap_index(at(taps, quotient(term, layout.channels)));
    return column + layout.offset(0, tap * layout.channels + modulo(term, layout.channels), 0);
  }

  CAFFE_INLINE void store(Index group, Index /*part*/, Index index, Index channel, Quad sum) const {
    const Window& window = product.shape.window;
    const Coordinates target = at(targets, modulo(index, count(targets)));
    const Index pixel =
        (target[0] * window.target_size(1) + target[1]) * window.target_size(2) + target[2];
    product.finish(group, quotient(index, count(targets)), pixel, channel, sum);
  }

 private:
  static CAFFE_INLINE Index count(const Array<Range, kSpatialAxes>& ranges) {
    return ranges[0].count * ranges[1].count * ranges[2].count;
  }

  static CAFFE_INLINE Coordinates at(const Array<Range, kSpatialAxes>& ranges, Index flat) {
    // A phase may have no taps, and is then never asked for one.
    Coordinates place = Window::unflatten(flat, ranges[0].count, greater(ranges[1].count, 1),
                                          greater(ranges[2].count, 1));
    CAFFE_UNROLL
    for (int a = 0; a < kSpatialAxes; ++a)
      place[a] = ranges[a].first + (ranges[a].count > 1 ? place[a] * ranges[a].step : 0);
    return place;
  }
};

// Lines are (tap, input channel) and output channels, four to a quad. A term is an output pixel.
struct StagedWeightGradient {
  WeightGradientProduct job;  // whose row for the bias stays unwritten

  static constexpr bool kQuadsAlongTerms = false;

  CAFFE_INLINE Index groups() const { return job.groups(); }
  CAFFE_INLINE Index parts() const { return job.parts(); }
  CAFFE_INLINE Index rows() const { return job.rows() - 1; }
  CAFFE_INLINE Index columns() const { return job.columns(); }
  CAFFE_INLINE Index terms() const { return job.shape().items * job.window().targets(); }
  CAFFE_INLINE WeightGradientProduct::Row row(Index group, Index index) const {
    return job.row(group, index);
  }
  CAFFE_INLINE const float* column(Index group, Index index) const {
    return job.column(group, index);
  }

  CAFFE_INLINE const float* address(const WeightGradientProduct::Row& row, Index index) const {
    const auto term = job.term({}, index);
    return job.window().connects(term.origin, row.shift) ? row.input + term.input_offset : nullptr;
  }

  CAFFE_INLINE const float* address(const float* column, Index index) const {
    return column + job.term({}, index).gradient_offset;
  }

  CAFFE_INLINE void store(Index group, Index part, Index row, Index channel, Quad sum) const {
    job.store(group, part, row, channel, sum);
  }
};

// A block's tile. A stage is 32 reals deep, and each of the eight warps has 32 columns.
struct StagedTile {
  int rows, columns;

  static constexpr int kStages = 3, kDepth = 32;
  CAFFE_INLINE constexpr int stage_quads() const { return (rows + columns) * kDepth / 4; }
};

template <class Product>
struct StagedJob {
  static constexpr const char* kSource = "cuda/device/staged.cuh";
  Product product;
};

}  // namespace caffe::cuda
