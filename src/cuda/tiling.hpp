// How each product is tiled: a fixed function of its shape and the GPU, so results repeat.
#pragma once

#include "cuda/device/products.hpp"

namespace caffe::cuda {

struct ProductSize {
  Algebra algebra;
  Index groups, rows, columns;
  Index terms, most_terms;  // in a tile's sum, on average and at most
  int depth;
  Index row_period = 0;       // if set, each run of this many rows is padded to whole tiles
  bool splits_terms = false;  // whether blocks may share a sum, each leaving a part
};

struct TilingChoice {
  Tiling tiling;
  Index parts;
  int registers;
};

TilingChoice choose_tiling(const ProductSize& size, int multiprocessors);

}  // namespace caffe::cuda
