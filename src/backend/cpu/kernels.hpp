// The jobs of the CPU's matrix kernels.
//
// In the 8-multiplication form a quaternion product is a lane-wise product of 8 floats, so one
// kernel serves both algebras: it multiplies elements of 1 or 8 floats. A tile is kTileRows rows
// by one panel of columns. It reaches its operands through a table of offsets.
#pragma once

#include "backend/cpu/winograd.hpp"
#include "caffe/kernel/convolution.hpp"
#include "core/window_tables.hpp"

namespace caffe::cpu {

inline constexpr int kTileRows = 6, kMostBlockRows = 16 * kTileRows;

CAFFE_INLINE constexpr int element_floats(Algebra algebra) {
  return algebra == Algebra::kQuaternion ? 8 : 1;
}

// Elements of the algebra in so many real channels.
CAFFE_INLINE constexpr Index elements(Algebra algebra, Index channels) {
  return algebra == Algebra::kQuaternion ? channels / 4 : channels;
}

// The floats of a packed pixel with so many real channels.
CAFFE_INLINE Index packed_floats(Algebra algebra, const Winograd& winograd, Index channels) {
  return round_up(elements(algebra, channels) * element_floats(algebra), winograd.used() ? 4 : 1);
}

// A matrix stored as panels of columns, each with all its rows together.
struct Panels {
  Index rows;
  Index floats;        // in a row of the whole matrix, padded to whole vectors
  Index panel_floats;  // the last panel may be narrower

  CAFFE_INLINE Index count() const { return ceil_div(floats, panel_floats); }
  CAFFE_INLINE Index width(Index panel) const {
    return min(panel_floats, floats - panel * panel_floats);
  }
  CAFFE_INLINE Index start(Index panel) const { return panel * panel_floats * rows; }
  CAFFE_INLINE Index size() const { return rows * floats; }
};

// A unit is a group, a panel and a block of source channels.
struct PackWeightsJob {
  static constexpr Index kBlock = 16;
  Convolution shape = {};
  Algebra algebra;
  Winograd winograd = {};
  Index point_slots;      // the taps of each point's product
  Index square_side = 0;  // if both axes are transformed
  Panels panels;
  const float* weights = nullptr;
  float* packed = nullptr;
};

// Some rows of an item's targets, and the rows of sources that they read.
struct Band {
  Int64 first_class, classes, targets, first_source_row, source_rows;
};

// A unit is a group, a chunk of items, a band of them and a share of the chunk's tiles.
struct CorrelationJob {
  Correlation product;
  Algebra algebra;
  Winograd winograd;
  Panels panels;
  const float* packed;
  Index chunk_items, shares, block_rows;
  struct Tables {
    Index band_count;
    const Band* bands;
    const PixelClass* classes;
    const Target* targets;
    const Term* terms;
  } tables;
};

// A unit is a group, a part of the batch and a share of the rows.
struct WeightGradientJob {
  WeightGradient product;
  Winograd winograd;
  Window padded;  // each point's window, over a copy of the input that has the padding in it
  Panels panels;  // of the output gradients of one chunk
  Index chunk_items, shares;
  const Index* row_offsets;
  const Term* terms;  // for each output pixel of a chunk
  PartialSums layout;
  float* partials;
};

struct Kernels {
  using Task = void (*)(const void* job, Index begin, Index end);
  int lanes, most_vectors;
  Task pack_weights, correlate, weight_gradient;
};

extern const Kernels kBaselineKernels, kAvx2Kernels, kAvx512Kernels;

// This thread's working memory, valid until it asks again.
float* thread_scratch(Index floats);

}  // namespace caffe::cpu
