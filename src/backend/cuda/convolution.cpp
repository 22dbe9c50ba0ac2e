#include "backend/cuda/convolution.hpp"

#include "backend/cuda/pipelining.hpp"
#include "backend/cuda/tiling.hpp"
#include "caffe/error.hpp"

namespace caffe::cuda {
namespace {

template <class Product>
void record(Recorder& recorder, const Product& product, const TilingChoice& choice,
            const GpuOptions& options) {
  const Algebra algebra = product.layout.algebra;
  const Tiling& tiling = choice.tiling;
  const std::string entry = text("multiply<caffe::Algebra(", int(algebra), "), ",
                                 uses_tf32(options), ", caffe::cuda::Tiling{", tiling.row_tiles,
                                 ", ", tiling.column_tiles, ", ", tiling.row_warps, "}>");
  recorder.add(
      TensorCoreJob<Product>{product}, {},
      {.entry = entry,
       .blocks = BlockPlace::count(product, tiling.block_rows(), tiling.block_columns(algebra)),
       .shared_bytes = tiling.shared_bytes(algebra),
       .registers = choice.registers,
       .variant = text(name_of(algebra), ", ", precision_of(options), ", ", tiling.block_rows(),
                       'x', tiling.block_columns(algebra), " in ", tiling.slices(), " slices")});
}

template <class Product>
void record(Recorder& recorder, const Product& product, const PlainChoice& choice,
            const GpuOptions&) {
  const Algebra algebra = product.layout.algebra;
  const PlainTile tile = choice.tile;
  recorder.add(
      PlainJob<Product>{product}, {},
      {.entry = text("multiply_plain<caffe::Algebra(", int(algebra), "), caffe::cuda::PlainTile{",
                     tile.rows, ", ", tile.quads, "}>"),
       .blocks = BlockPlace::count(product, tile.rows, tile.columns(algebra)),
       .shared_bytes = tile.shared_bytes(algebra),
       .registers = recorder.any_size() ? 256 : 128,
       .variant = text(name_of(algebra), ", float32, ", tile.rows, 'x', tile.columns(algebra))});
}

// The mean and the greatest number of taps that connect one target pixel.
std::pair<double, Index> connected_taps(const Window& window) {
  std::pair<double, Index> taps{1, 1};
  for (int a = 0; a < kSpatialAxes; ++a) {
    Index total = 0, most = 0;
    for (Index position = 0; position < window.target_size(a); ++position) {
      const Index count = window.axes[a].taps_of(position, window.transposed).count;
      total += count;
      most = max(most, count);
    }
    taps = {taps.first * double(total) / double(window.target_size(a)), taps.second * most};
  }
  return taps;
}

}  // namespace

void record_correlation(Recorder& recorder, const Correlation& product, const GpuOptions& options) {
  const Convolution& shape = product.shape;
  const Window& window = shape.window;
  // A quaternion tile is 8 columns wide. With 4 or fewer, expanding to reals wastes no more.
  const bool pipelines = suits_pipelining(product, recorder.any_size(), options.target);
  const bool mixes = !pipelines && shape.has_whole_quaternions() &&
                     (shape.target_channels() > 16 || !has_tf32(options.target));
  const PackedWeights layout =
      PackedWeights::of(shape, mixes ? Algebra::kQuaternion : Algebra::kReal);
  Correlation with_packed = product;
  with_packed.weights = recorder.once(text(packing_key(product), mixes), [&] {
    float* const packed = recorder.scratch(layout.count(shape.groups));
    recorder.map(Extent{shape.groups, layout.columns * layout.channels, window.taps()},
                 PackWeights{shape.of_any_size(), layout, product.weights,
                             uses_tf32(options) ? kTf32Rounding : 1, packed});
    return packed;
  });

  if (pipelines) return record_pipelined(recorder, with_packed, layout, options);

  ProductSize size{
      .algebra = layout.algebra,
      .groups = shape.groups,
      .rows = pixels_to_suit(shape, recorder.any_size()),
      .columns = layout.columns,
      .terms = layout.terms,
      .most_terms = layout.terms,
      .depth = int(min(shape.source_channels(), 4)),
      .aligned_quads = product.source.group(0, shape.source_channels()).has_aligned_quads(),
      .any_size = recorder.any_size()};
  if (!has_tf32(options.target)) {
    return record(recorder, CorrelationProduct{with_packed, layout, 1},
                  choose_plain_tile(size, options.target), options);
  }

  // Interleaving items costs some reuse of the cache, and rows to pad the batch with.
  const auto [mean_taps, most_taps] = connected_taps(window);
  const bool interleaves =
      !recorder.any_size() &&
      1.3 * mean_taps * double(round_up(shape.items, 16)) < double(window.taps() * shape.items);
  if (interleaves) {
    size.terms = Index(mean_taps * double(layout.channels));
    size.most_terms = most_taps * layout.channels;
    size.row_period = shape.items;
  }
  const TilingChoice choice = choose_tiling(size, options);
  record(recorder,
         CorrelationProduct{with_packed, layout, interleaves ? 16 * choice.tiling.row_tiles : 1},
         choice, options);
}

Backend::Partials record_weight_gradient(Recorder& recorder, const WeightGradient& product,
                                         const GpuOptions& options) {
  if (suits_pipelining(product, recorder.any_size(), options.target))
    return record_pipelined(recorder, product, options);
  const Convolution& shape = product.shape;
  const Algebra algebra = shape.has_whole_quaternions() ? Algebra::kQuaternion : Algebra::kReal;
  WeightGradientProduct job{product, PartialSums::of(shape, algebra, 1), nullptr};
  const Index terms = pixels_to_suit(shape, recorder.any_size());
  const ProductSize size{.algebra = algebra,
                         .groups = shape.groups,
                         .rows = job.rows(),
                         .columns = job.columns(),
                         .terms = terms,
                         .most_terms = terms,
                         .depth = job.depth(),
                         .splits_terms = true,
                         .any_size = recorder.any_size()};
  const auto record_as = [&](const auto& choice) {
    job.layout.parts = choice.parts;
    job.partials = recorder.scratch(job.layout.count());
    record(recorder, job, choice, options);
  };
  has_tf32(options.target) ? record_as(choose_tiling(size, options))
                           : record_as(choose_plain_tile(size, options.target));
  return {job.layout, job.partials};
}

}  // namespace caffe::cuda
