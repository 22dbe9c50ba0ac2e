#include "cuda/tiling.hpp"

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
  CostModel(const ProductSize& size, Tiling tiling) : size_(size), tiling_(tiling) {}

  // The sums and two sets of operands.
  int live_values() const { return tiles() * (is_quaternion() ? 32 : 8) + 2 * loads() * lanes(); }
  bool spills() const { return live_values() > 240; }
  int registers() const { return live_values() <= 104 ? 128 : 256; }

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
};

}  // namespace

TilingChoice choose_tiling(const ProductSize& size, int multiprocessors) {
  const std::span<const WarpTile> tiles =
      size.algebra == Algebra::kReal ? std::span<const WarpTile>(kRealTiles) : kQuaternionTiles;
  TilingChoice best{};
  Index least = 0;
  for (const auto& [row_tiles, column_tiles] : tiles) {
    for (const int row_warps : {1, 2, 4, 8}) {
      // Blocks of unequal length even out best when they are small.
      if (size.most_terms > size.terms && (row_warps != 2 || row_tiles > 1)) continue;
      const Tiling tiling{row_tiles, column_tiles, row_warps};
      const CostModel model(size, tiling);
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

}  // namespace caffe::cuda
