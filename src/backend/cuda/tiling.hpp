// How each product is tiled: a fixed function of its shape and the GPU, so results repeat.
#pragma once

#include <algorithm>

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

// The count of all items' target pixels that a product's kernel is chosen for. One for any size
// takes a typical count.
inline Index pixels_to_suit(const Convolution& shape, bool any_size) {
  const Window& window = shape.window;
  if (!any_size) return shape.items * window.targets();
  return std::ranges::all_of(window.axes.items, &Axis::is_one_window) ? 64 * window.targets()
                                                                      : 8192;
}

struct ProductSize {
  Algebra algebra;
  Index groups, rows, columns;
  Index terms, most_terms;  // in a tile's sum, on average and at most
  int depth;
  Index row_period = 0;       // if set, each run of this many rows is padded to whole tiles
  bool splits_terms = false;  // whether blocks may share a sum, each leaving a part
  bool aligned_quads = true;
  bool any_size = false;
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
