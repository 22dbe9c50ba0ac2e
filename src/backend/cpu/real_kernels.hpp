// The jobs of the kernels for real weights that finish their sums in registers.
#pragma once

#include "backend/cpu/kernels.hpp"

namespace caffe::cpu {

// An epilogue in which one offset finds a result in every tensor, and each channel is on its own.
struct PlainEpilogue {
  float* to;
  const float *addend = nullptr, *gating = nullptr;
  ChannelAffine affine = {};
  Rectifier rectifier = {};
  Index channels, item_stride = 0, pixel_stride = 0;  // channels of one group

  CAFFE_INLINE PlainEpilogue group(Index index) const {
    const auto moved = [&](auto* values) { return values ? values + index * channels : nullptr; };
    return {moved(to),     moved(addend),
            moved(gating), {moved(affine.bias), moved(affine.scale), moved(affine.slopes)},
            rectifier,     channels,
            item_stride,   pixel_stride};
  }
};

// Terms whose sources are a channel's stride apart, and whose weights are consecutive rows.
struct Run {
  Int64 offset, row, count;
};

// A unit is a group, a chunk of items, a band of them and a share of the panels.
struct DirectJob {
  Input source;  // with the channels of one group
  PlainEpilogue target;
  Panels panels;
  const float* packed;
  struct Division {
    Index items, groups, chunks, bands, shares;
  } division;
  const Band* bands;
  const PixelClass* classes;  // whose terms are runs
  const Target* targets;
  const Run* runs;
};

// Winograd's method over both axes of a 3 x 3 kernel. A unit is a chunk of squares of outputs, and
// a share of the panels.
struct SquaresJob {
  static constexpr Index kMostSquares = 4 * kTileRows;  // in a chunk
  Input source;
  PlainEpilogue target;
  Axis rows, columns;
  Panels panels;
  const float* packed;
  Index side, items, chunks, shares;
};

// A unit is a row of targets.
struct DepthwiseJob {
  static constexpr Array<int, 4> kWidths{{7, 5, 3, 1}};  // of the tiles that there are kernels for
  Input source;
  PlainEpilogue target;
  Axis rows, columns;
  const float* weights;  // by tap, then channel
  Index tile_width;

  // Nets from TensorFlow pad a strided layer further, and then cut its first row and column.
  static constexpr int most_pad(int kernel, int stride) { return kernel / 2 + stride - 1; }
};

// A unit is a row of targets. No window is empty.
struct MaxPoolJob {
  static constexpr Index kWidest = 16;  // of the windows
  Input source;
  PlainEpilogue target;
  Axis rows, columns;
};

struct RealKernels {
  Kernels::Task direct, squares, depthwise, max_pool;
};

extern const RealKernels kBaselineRealKernels, kAvx2RealKernels, kAvx512RealKernels;

}  // namespace caffe::cpu
