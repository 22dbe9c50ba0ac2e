#include "backend/cuda/tiling.hpp"

#include <algorithm>
#include <span>
#include <utility>

namespace caffe::cuda {
namespace {

// Row tiles and column tiles of one warp.
using WarpTile = std::pair<int, int>;
constexpr WarpTile kQuaternionTiles[] = {{1, 1}, {1, 2}, {2, 1}, {2, 2}};
constexpr WarpTile kRealTiles[] = {{1, 1}, {2, 1}, {1, 2}, {2, 2}, {4, 1}, {5, 1}, {5, 2}};

// The kernel is bound by instruction issue, so its time follows the work of the busiest
// multiprocessor. The weights are a least-squares fit to timings of many tilings on an H100; the
// unit is about a nanosecond.
class CostModel {
 public:
  CostModel(const ProductSize& size, Tiling tiling, const GpuOptions& options)
      : size_(size), tiling_(tiling), options_(options) {}

  // The sums and two sets of operands.
  int live_values() const { return tiles() * (is_quaternion() ? 32 : 8) + 2 * loads() * lanes(); }
  // A correlation also keeps where each row is, and with few slices its results' places too. A quad
  // that is loaded in four pieces takes an address for each.
  // Without constant sizes, the places of one tile's rows are all that fit.
  bool spills() const {
    if (size_.any_size && !size_.splits_terms && tiling_.row_tiles > 1) return true;
    const int row = size_.aligned_quads || size_.depth < 4 ? 8 : 16;
    const int places = size_.splits_terms ? 0 : row * tiling_.row_tiles + (tiling_.slices() < 4);
    const int room = is_crowded() ? 160 : options_.target.architecture >= 100 ? 216 : 240;
    return live_values() + places > room;
  }
  int registers() const { return !is_crowded() && live_values() <= 104 ? 128 : 256; }

  Index blocks() const {
    const Index rows = size_.row_period ? size_.rows / size_.row_period *
                                              round_up(size_.row_period, 16 * tiling_.row_tiles)
                                        : size_.rows;
    return size_.groups * ceil_div(rows, tiling_.block_rows()) *
           ceil_div(size_.columns, tiling_.block_columns(size_.algebra));
  }

  Index time(Index parts, int multiprocessors) const {
    const Index rounds = ceil_div(blocks() * parts, multiprocessors);
    const Index partial_floats =
        size_.groups * size_.rows * size_.columns * (is_quaternion() ? 4 : 1);
    const Index usual = block_time(ceil_div(size_.terms, parts));
    const Index longest = block_time(ceil_div(size_.most_terms, parts));
    return (rounds - 1) * usual + longest + (parts - 1) * partial_floats / 500;
  }

 private:
  // By each operand's remainder in float32, or by sizes that are not constants.
  bool is_crowded() const { return !options_.tf32 || size_.any_size; }
  bool is_quaternion() const { return size_.algebra == Algebra::kQuaternion; }
  int lanes() const { return is_quaternion() ? 4 : size_.depth; }
  int tiles() const { return tiling_.row_tiles * tiling_.column_tiles; }
  int loads() const {
    return 4 * tiling_.row_tiles + (is_quaternion() ? 2 : 4) * tiling_.column_tiles;
  }

  Index block_time(Index terms) const {
    const int step =
        18 + loads() * ((is_quaternion() ? 23 : 5) + 7 * lanes()) + 8 * tiles() * lanes();
    return ceil_div(terms, 8 * tiling_.slices()) * step + 42 + 57 * tiling_.owned(size_.algebra);
  }

  const ProductSize& size_;
  Tiling tiling_;
  const GpuOptions& options_;
};

}  // namespace

TilingChoice choose_tiling(const ProductSize& size, const GpuOptions& options) {
  const GpuProperties& gpu = options.target;
  const int multiprocessors = gpu.multiprocessors;
  const std::span<const WarpTile> tiles =
      size.algebra == Algebra::kReal ? std::span<const WarpTile>(kRealTiles) : kQuaternionTiles;
  TilingChoice best{};
  Index least = 0;
  for (const auto& [row_tiles, column_tiles] : tiles) {
    for (const int row_warps : {1, 2, 4, 8}) {
      // Blocks of unequal length even out best when they are small.
      if (size.most_terms > size.terms && (row_warps != 2 || row_tiles > 1)) continue;
      const Tiling tiling{row_tiles, column_tiles, row_warps};
      if (tiling.shared_bytes(size.algebra) > gpu.shared_bytes) continue;
      const CostModel model(size, tiling, options);
      const Index filling = size.splits_terms ? multiprocessors / model.blocks() : 1;
      for (const Index parts : {Index(1), filling / 4, filling / 2, filling}) {
        if (parts < 1 || model.spills()) continue;
        const Index time = model.time(parts, multiprocessors);
        if (least > 0 && time >= least) continue;
        least = time;
        best = {tiling, parts, model.registers()};
      }
    }
  }
  return best;
}

// As wide as the product, and as tall as leaves each multiprocessor two blocks.
PlainChoice choose_plain_tile(const ProductSize& size, const GpuProperties& gpu) {
  constexpr int kMostRows = 128, kMostRowsInThread = 4, kLeastTermsInPart = 128;
  const Index quads = size.algebra == Algebra::kReal ? ceil_div(size.columns, 4) : size.columns;
  const int across = quads <= 4 ? 4 : quads <= 8 ? 8 : 16, least_rows = kGpuBlockThreads / across;
  const Index wanted = 2 * gpu.multiprocessors;
  const Index most_parts = size.splits_terms ? max(size.terms / kLeastTermsInPart, 1) : 1;
  const auto blocks = [&](int rows) {
    return size.groups * ceil_div(size.rows, rows) * ceil_div(quads, across);
  };
  int rows = min(kMostRowsInThread * least_rows, kMostRows);
  while (rows > least_rows && (rows >= 2 * size.rows || blocks(rows) * most_parts < wanted))
    rows /= 2;
  return {{rows, across}, std::clamp(wanted / blocks(rows), Index(1), most_parts)};
}

}  // namespace caffe::cuda
