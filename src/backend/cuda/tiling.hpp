// How each product is tiled: a fixed function of its shape and the GPU, so results repeat.
#pragma once

#include "backend/cuda/kernel/products.hpp"
#include "caffe/detail/backend.hpp"

namespace caffe::cuda {

inline bool has_tf32(const GpuProperties& gpu) { return gpu.architecture >= 80; }
inline bool uses_tf32(const GpuOptions& options) {
  return options.tf32 && has_tf32(options.target);
}
inline const char* precision_of(const GpuOptions& options) {
  return uses_tf32(options) ? "TF32" : "float32";
}

inline bool has_aligned_quads(const Input& tensor, Index channels) {
  return tensor.channel_stride == 1 &&
         (channels | tensor.item_stride | tensor.pixel_stride) % 4 == 0;
}

struct ProductSize {
  Algebra algebra;
  Index groups, rows, columns;
  Index terms, most_terms;  // in a tile's sum, on average and at most
  int depth;
  Index row_period = 0;       // if set, each run of this many rows is padded to whole tiles
  bool splits_terms = false;  // whether blocks may share a sum, each leaving a part
  bool aligned_quads = true;
};

struct TilingChoice {
  Tiling tiling;
  Index parts;
  int registers;
};

TilingChoice choose_tiling(const ProductSize& size, const GpuOptions& options);

struct PlainChoice {
  PlainTile tile;
  Index parts;
};

PlainChoice choose_plain_tile(const ProductSize& size, const GpuProperties& gpu);

}  // namespace caffe::cuda
