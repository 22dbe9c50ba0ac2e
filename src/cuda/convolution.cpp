// Chooses how each product is tiled, as a fixed function of its shape and the GPU.
#include "cuda/convolution.hpp"

#include <algorithm>
#include <cstdio>
#include <cstdlib>

#include "caffe/error.hpp"
#include "cuda/device/products.hpp"

namespace caffe::cuda {
namespace {

struct Choice {
  Algebra algebra;
  Tiling tiling;
  Index extra;
};

bool forced(const char* name, Choice& c) {
  const char* v = std::getenv(name);
  int a;
  Tiling& t = c.tiling;
  if (!v || sscanf(v, "%d %d %d %d %d %d %ld", &a, &t.row_tiles, &t.column_tiles, &t.row_warps,
                   &t.column_warps, &t.steps, &c.extra) != 7)
    return false;
  c.algebra = Algebra(a);
  return true;
}

// A quaternion tile is 8 columns wide. With 4 or fewer, expanding to reals wastes no more.
Algebra algebra_for(const Convolution& shape) {
  return shape.has_whole_quaternions() && shape.target_channels() > 16 ? Algebra::kQuaternion
                                                                       : Algebra::kReal;
}

Tiling tiling_for(Algebra algebra, Index rows, Index columns, Index terms, Index copies,
                  const GpuOptions& options) {
  Tiling tiling{1, 1, 1, 1, 2};
  const Index wanted = options.target.multiprocessors * 8;
  const auto warps = [&] {
    return copies * ceil_div(rows, 16 * tiling.row_tiles) *
           ceil_div(columns, tiling.warp_columns(algebra));
  };
  if (columns > tiling.warp_columns(algebra) &&
      warps() * lesser(ceil_div(terms, 32), 8) >= 2 * wanted)
    tiling.column_tiles = 2, tiling.steps = 1;
  int slices = 1;
  while (slices < 8 && warps() * slices < wanted && terms > 8 * slices) slices *= 2;
  tiling.row_warps = 8 / slices;
  while (tiling.row_warps > 1 && 8 * tiling.row_warps >= rows)
    tiling.row_warps /= 2, tiling.column_warps *= 2;
  return tiling;
}

int registers_for(Algebra algebra, Tiling t) {
  const bool real = algebra == Algebra::kReal;
  const int need = t.row_tiles * t.column_tiles * (real ? 8 : 32) +
                   t.steps * (16 * t.row_tiles + (real ? 16 : 8) * t.column_tiles) +
                   (real ? 24 : 32);
  return need <= 64 ? 64 : need <= 80 ? 80 : need <= 144 ? 128 : 256;
}

template <class Product>
void record(Recorder& recorder, const Product& product, Algebra algebra, Tiling tiling,
            const GpuOptions& options) {
  const Index blocks =
      product.groups() * product.parts() * ceil_div(product.rows(), tiling.block_rows()) *
      ceil_div(product.columns(), tiling.warp_columns(algebra) * tiling.column_warps);
  const Index shared_bytes =
      tiling.slices() == 1 ? 0 : kGpuBlockThreads * tiling.owned(algebra) * sizeof(Quad);
  const std::string entry =
      text("multiply<caffe::Algebra(", int(algebra), "), ", options.tf32, ", caffe::cuda::Tiling{",
           tiling.row_tiles, ", ", tiling.column_tiles, ", ", tiling.row_warps, ", ",
           tiling.column_warps, ", ", tiling.steps, "}>");
  recorder.add(TensorCoreJob<Product>{product}, {},
               {entry, blocks, shared_bytes, registers_for(algebra, tiling)});
}

}  // namespace

void record_correlation(Recorder& recorder, const Correlation& product, const GpuOptions& options) {
  const Convolution& shape = product.shape;
  Choice c{algebra_for(shape),
           {},
           shape.window.transposed && shape.window.taps() > 1 && shape.items >= 12};
  const bool force = forced(shape.window.transposed ? "TILE_D" : "TILE_F", c);
  const PackedWeights layout = PackedWeights::of(shape, c.algebra);
  float* const packed = recorder.scratch(layout.offset(shape.groups, 0, 0));
  recorder.map(Extent{shape.groups, layout.columns * layout.channels, shape.window.taps()},
               PackWeights{shape, layout, product.weights, packed});

  const Index terms =
      shape.window.transposed && c.extra
          ? greater(layout.terms * shape.window.sources() / shape.window.targets(), layout.channels)
          : layout.terms;
  if (!force)
    c.tiling = tiling_for(c.algebra, shape.items * shape.window.targets(), layout.columns, terms,
                          shape.groups, options);
  CorrelationProduct packed_product{product, layout, c.extra ? 16 * c.tiling.row_tiles : 1};
  packed_product.product.weights = packed;
  record(recorder, packed_product, c.algebra, c.tiling, options);
}

Backend::Partials record_weight_gradient(Recorder& recorder, const WeightGradient& product,
                                         const GpuOptions& options) {
  const Convolution& shape = product.shape;
  Choice c{shape.has_whole_quaternions() ? Algebra::kQuaternion : Algebra::kReal, {}, 1};
  if (!forced("TILE_W", c)) {
    const Index terms = shape.items * shape.window.targets();
    const Index rows = PartialSums::of(shape, c.algebra, 1).rows,
                columns = shape.outputs / (c.algebra == Algebra::kReal ? 1 : 4);
    if (terms < 512) {
      c.tiling = tiling_for(c.algebra, rows, columns, terms, shape.groups, options);
    } else {
      c.tiling = c.algebra == Algebra::kReal
                     ? Tiling{rows > 32 ? 3 : 2, columns > 16 ? 2 : 1, 1, 1, 2}
                     : Tiling{1, columns > 8 ? 2 : 1, 1, 1, columns > 8 ? 1 : 2};
      const Index blocks = shape.groups * ceil_div(rows, c.tiling.block_rows()) *
                           ceil_div(columns, c.tiling.warp_columns(c.algebra));
      c.extra = std::clamp(2 * options.target.multiprocessors / blocks, Index(1), terms / 256);
    }
  }
  const PartialSums layout = PartialSums::of(shape, c.algebra, c.extra);
  float* const partials = recorder.scratch(layout.count());
  record(recorder, WeightGradientProduct{product, layout, partials}, c.algebra, c.tiling, options);
  return {layout, partials};
}

}  // namespace caffe::cuda
