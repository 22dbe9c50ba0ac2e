// A convolution's products as real matrices of aligned quads, for pipelined.cuh to copy. Quaternion
// weights are expanded: at these sizes the tensor cores gain nothing from mixing.
//
// Each of the two operands has lines, the rows or columns of the result, and a product sums over
// terms. `find` gives the quad of a line and a term.
#pragma once

#include "backend/cuda/kernel/products.hpp"

namespace caffe::cuda {

// Offsets take half the registers of pointers, and the large tile has none to spare.
struct PipelinedQuad {
  const float* tensor;
  Index offset;
  bool exists;  // otherwise it is zero
};

// Lines are target pixels and target channels. A term is a tap and a quad of source channels.
struct PipelinedCorrelation {
  Correlation product;  // with packed weights
  PackedWeights layout;
  // A strided input gradient is a job for each phase, so that no tap is wasted.
  Array<Range, kSpatialAxes> targets, taps;

  CAFFE_INLINE Role role_of(int field) const { return field == 3 ? Role::kFixed : Role::kSize; }

  static constexpr bool kQuadsAlongTerms = true;

  struct Row {
    Index offset;
    unsigned taps;  // for each axis in turn, a bit for each tap that meets no padding
  };
  static_assert(sizeof(Row) <= sizeof(Quad));
  static constexpr int kMostTapBits = 32;

  CAFFE_INLINE Index groups() const { return product.shape.groups; }
  CAFFE_INLINE Index parts() const { return 1; }
  CAFFE_INLINE Index rows() const { return product.shape.items * count(targets); }
  CAFFE_INLINE Index columns() const { return layout.columns; }
  CAFFE_INLINE Index terms() const { return count(taps) * layout.channels; }

  CAFFE_INLINE Row row(Index group, Index index) const {
    const Window::Part origin =
        product.shape.window.origin(at(targets, modulo(index, count(targets))));
    const Window& window = product.shape.window;
    unsigned reached = 0;
    each_axis([&](int a) {
      for (Index tap = 0; tap < window.axes[a].kernel; ++tap)
        reached |= window.connects(origin, window.shift({tap, tap, tap}), a) ? bit(a, tap) : 0;
    });
    return {product.source.offset(quotient(index, count(targets)), origin.pixel,
                                  4 * group * layout.channels),
            reached};
  }

  CAFFE_INLINE Index column(Index group, Index index) const {
    return layout.offset(group, 0, index);
  }

  CAFFE_INLINE PipelinedQuad find(const Row& row, Index term) const {
    const Window& window = product.shape.window;
    const Coordinates tap = at(taps, quotient(term, layout.channels));
    const Window::Part shift = window.shift(tap);
    unsigned needed = 0;
    each_axis(
        [&](int a) { needed |= window.transposed || window.axes[a].pad > 0 ? bit(a, tap[a]) : 0; });
    const Input& source = product.source;
    return {source.data,
            row.offset + source.offset(0, shift.pixel, 4 * modulo(term, layout.channels)),
            (row.taps & needed) == needed};
  }

  CAFFE_INLINE PipelinedQuad find(Index column, Index term) const {
    const Index tap = product.shape.window.tap_index(at(taps, quotient(term, layout.channels)));
    const Index packed_term = tap * layout.channels + modulo(term, layout.channels);
    return {product.weights, column + layout.offset(0, packed_term, 0), true};
  }

  CAFFE_INLINE void store(Index group, Index /*part*/, Index index, Index channel, Quad sum) const {
    const Window& window = product.shape.window;
    const Coordinates target = at(targets, modulo(index, count(targets)));
    const Index pixel =
        (target[0] * window.target_size(1) + target[1]) * window.target_size(2) + target[2];
    product.finish(group, quotient(index, count(targets)), pixel, channel, sum);
  }

 private:
  CAFFE_INLINE unsigned bit(int a, Index tap) const {
    const auto& axes = product.shape.window.axes;
    // The remainder is for terms past the last.
    return 1u << modulo(tap + (a > 0 ? axes[0].kernel : 0) + (a > 1 ? axes[1].kernel : 0),
                        kMostTapBits);
  }

  static CAFFE_INLINE Index count(const Array<Range, kSpatialAxes>& ranges) {
    return ranges[0].count * ranges[1].count * ranges[2].count;
  }

  static CAFFE_INLINE Coordinates at(const Array<Range, kSpatialAxes>& ranges, Index flat) {
    // A phase may have no taps, and is then never asked for one.
    Coordinates place =
        Window::unflatten(flat, ranges[0].count, max(ranges[1].count, 1), max(ranges[2].count, 1));
    each_axis([&](int a) {
      place[a] = ranges[a].first + (ranges[a].count > 1 ? place[a] * ranges[a].step : 0);
    });
    return place;
  }
};

// Lines are (tap, input channel) and output channels, four to a quad. A term is an output pixel.
struct PipelinedWeightGradient {
  WeightGradientProduct job;  // whose row for the bias stays unwritten

  static constexpr bool kQuadsAlongTerms = false;

  struct Row {
    Index offset;
    Window::Part shift;
  };

  CAFFE_INLINE Index groups() const { return job.groups(); }
  CAFFE_INLINE Index parts() const { return job.parts(); }
  CAFFE_INLINE Index rows() const { return job.rows() - 1; }
  CAFFE_INLINE Index columns() const { return job.columns(); }
  CAFFE_INLINE Index terms() const { return job.shape().items * job.window().targets(); }

  CAFFE_INLINE Row row(Index group, Index index) const {
    const WeightGradientProduct::Row line = job.row(group, index);
    return {Index(line.input - job.product.input.data), line.shift};
  }
  CAFFE_INLINE Index column(Index group, Index index) const {
    return Index(job.column(group, index) - job.product.output_gradient.data);
  }

  CAFFE_INLINE PipelinedQuad find(const Row& row, Index index) const {
    const auto term = job.term({}, index);
    return {job.product.input.data, row.offset + term.input_offset,
            job.window().connects(term.origin, row.shift)};
  }

  CAFFE_INLINE PipelinedQuad find(Index column, Index index) const {
    return {job.product.output_gradient.data, column + job.term({}, index).gradient_offset, true};
  }

  CAFFE_INLINE void store(Index group, Index part, Index row, Index channel, Quad sum) const {
    job.store(group, part, row, channel, sum);
  }
};

// A block's tile. A stage is 32 reals deep, and each of the eight warps has 32 columns.
struct PipelinedTile {
  int rows, columns;

  static constexpr int kStages = 3, kDepth = 32;
  CAFFE_INLINE constexpr int stage_quads() const { return (rows + columns) * kDepth / 4; }
  // The stages, then a table of the rows.
  CAFFE_INLINE constexpr Index shared_bytes() const {
    return (kStages * stage_quads() + rows) * sizeof(Quad);
  }
};

template <class Product>
struct PipelinedJob {
  static constexpr const char* kSource = "backend/cuda/kernel/pipelined.cuh";
  Product product;
};

}  // namespace caffe::cuda
