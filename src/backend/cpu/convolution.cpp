// Divides a convolution among threads and builds the kernels' tables.
#include "backend/cpu/convolution.hpp"

#include <algorithm>
#include <utility>

#include "backend/cpu/planning.hpp"
#include "backend/cpu/real_products.hpp"

namespace caffe::cpu {
namespace {

struct Sizes {
  Index chunk_floats, largest_chunk_floats, least_chunk_terms, unblocked_panel_floats;
};

// Wide panels leave less of the caches to the rest.
Sizes sizes_for(Algebra algebra) {
  return has_wide_panels(algebra) ? Sizes{kChunkFloats / 2, kChunkFloats, 32, 6 << 10}
                                  : Sizes{kChunkFloats, kLargestChunkFloats, 128, kChunkFloats / 2};
}

Algebra algebra_for(const Convolution& shape) {
  return shape.has_whole_quaternions() ? Algebra::kQuaternion : Algebra::kReal;
}

// A pointwise product between channels-last tensors becomes one with an item for each pixel, so
// that its chunks fit the cache however large the images are.
template <class Product>
Product by_pixel_if_pointwise(const Product& product) {
  const Index pixels = product.shape.window.targets();
  bool fits = product.shape.window.taps() == 1;
  for (const Axis& axis : product.shape.window.axes.items)
    fits &= axis.stride == 1 && axis.pad == 0;
  Product flat = product;
  each_tensor(flat, [&](auto& tensor) {
    fits &= std::exchange(tensor.item_stride, tensor.pixel_stride) == pixels * tensor.pixel_stride;
  });
  flat.shape.items *= pixels;
  flat.shape.window.axes = {};
  return fits && pixels > 1 ? flat : product;
}

// Winograd's method, if it saves more multiply-adds than its transforms cost. The costs were fitted
// to timings of random shapes.
Winograd winograd_for(const Convolution& shape, Algebra algebra) {
  constexpr Index kTargetCost = 32, kSourceCost = 64, kWeightCost = 32;
  const Window& window = shape.window;
  const Axis& axis = window.axes[2];
  if (axis.stride > 1 || axis.dilation > 1 || axis.kernel < 2 || axis.kernel >= kPoints) return {};
  const Winograd winograd = Winograd::along(window);
  const auto vectors = [&](Index channels) {
    return ceil_div(floats_in(algebra, channels), kernels().lanes);
  };
  const auto connections = [](const Axis& along) {
    Index count = 0;
    for (Index o = 0; o < along.output; ++o) count += along.taps_of(o, false).count;
    return double(count);
  };
  const double weights =
      elements(algebra, shape.source_channels()) * vectors(shape.target_channels());
  const double saved = weights * connections(window.axes[0]) * connections(window.axes[1]) *
                       (connections(axis) - kPoints * winograd.count());
  const Window each = winograd.applied_to(window);
  const double spent = kTargetCost * each.targets() * vectors(shape.target_channels()) +
                       kSourceCost * each.sources() * vectors(shape.source_channels());
  return shape.items * (saved - spent) > kWeightCost * weights * each.taps() ? winograd
                                                                             : Winograd{};
}

std::string variant_of(Algebra algebra, const Winograd& winograd, Index bands = 1) {
  return std::string(name_of(algebra)) + (winograd.used() ? ", Winograd" : ", direct") +
         (bands > 1 ? ", in bands" : "");
}

}  // namespace

void record_correlation(Recorder& recorder, const Correlation& given, int threads) {
  const Correlation product = by_pixel_if_pointwise(given);
  const Convolution& shape = product.shape;
  const Algebra algebra = algebra_for(shape);
  const Winograd winograd = winograd_for(shape, algebra);
  if (algebra == Algebra::kReal &&
      (record_squares(recorder, product, threads) ||
       (!winograd.used() && record_direct(recorder, product, threads))))
    return;
  const Window window = winograd.applied_to(shape.window);
  const Index channels = elements(algebra, shape.source_channels());
  const Panels panels =
      panels_for(algebra, winograd.points() * window.taps() * channels, shape.target_channels());

  const float* const weights = pack_weights(recorder, product,
                                            {.algebra = algebra,
                                             .winograd = {winograd.taps},
                                             .point_slots = window.taps(),
                                             .panels = panels});

  // Plain reals are read where they lie, and everything else from a channels-last copy.
  const Index pixel_floats = packed_floats(algebra, winograd, shape.source_channels());
  WindowTables tables =
      algebra == Algebra::kReal && !winograd.used()
          ? tabulate(window, channels, product.source.channel_stride, product.source.pixel_stride)
          : tabulate(window, channels, element_floats(algebra), pixel_floats);

  const Sizes sizes = sizes_for(algebra);
  // Each chunk reads all the weights, so large weights call for large chunks.
  const Index item_floats = winograd.points() * window.sources() * pixel_floats;
  const Index budget = std::clamp(panels.size(), sizes.chunk_floats, sizes.largest_chunk_floats);
  const Index wanted = round_up(ceil_div(shape.items * item_floats, budget), threads);
  Index chunk_items = ceil_div(shape.items, wanted);
  // Pixels near a border fill their tiles only across items.
  if (std::ssize(tables.targets) < kTileRows * std::ssize(tables.classes)) {
    chunk_items = min(round_up(chunk_items, kTileRows), ceil_div(shape.items, threads));
  }
  // Large images are cut up, but not so finely that the rows which bands share outweigh the rest.
  const bool is_volume = window.axes[0].input > 1 || window.axes[0].output > 1;
  const Index most_bands = is_volume || chunk_items > 1
                               ? 1
                               : max(window.target_size(1) / (4 * window.axes[1].kernel), 1);
  const std::vector<Band> bands =
      cut_into_bands(window, std::clamp(wanted / shape.items, Index(1), most_bands), tables);
  for (Target& target : tables.targets) {
    const Index in_row = window.target_size(2);
    target.pixel = target.pixel / in_row * shape.window.target_size(2) +
                   target.pixel % in_row * winograd.width();
  }
  const Index chunks = shape.groups * ceil_div(shape.items, chunk_items) * std::ssize(bands);
  const Index shares = ceil_div(threads, chunks);

  // A panel that stays near the first-level cache needs no blocks, and its sums stay there too.
  const Index block_rows =
      panels.start(1) > sizes.unblocked_panel_floats ? kMostBlockRows : kTileRows;

  Correlation without_weights = product;
  without_weights.weights = nullptr;
  recorder.add(CorrelationJob{without_weights,
                              algebra,
                              winograd,
                              panels,
                              weights,
                              chunk_items,
                              shares,
                              block_rows,
                              {std::ssize(bands), recorder.constant(bands),
                               recorder.constant(tables.classes), recorder.constant(tables.targets),
                               recorder.constant(tables.terms)}},
               {kernels().correlate, chunks * shares, work_of(shape, algebra),
                variant_of(algebra, winograd, std::ssize(bands))},
               {});
}

Backend::Partials record_weight_gradient(Recorder& recorder, const WeightGradient& given,
                                         int threads) {
  const WeightGradient product = by_pixel_if_pointwise(given);
  const Convolution& shape = product.shape;
  const Algebra algebra = algebra_for(shape);
  const Winograd winograd = winograd_for(shape, algebra);
  Window padded = winograd.applied_to(shape.window);
  for (Axis& axis : padded.axes.items) axis.input += 2 * std::exchange(axis.pad, 0);
  const Index pixels = padded.targets(),
              pixel_floats = packed_floats(algebra, winograd, shape.inputs);
  const Index item_floats = padded.sources() * pixel_floats;

  // Parts of the batch each have their own sums, which pays only if each has much to add up.
  constexpr Index kLeastTermsInPart = 128;
  const Index tasks = ceil_div(threads, shape.groups);
  const Index parts =
      std::clamp(shape.items * pixels / kLeastTermsInPart, Index(1), min(tasks, shape.items));
  const Index shares = ceil_div(tasks, parts);
  const PartialSums layout = PartialSums::of(shape, algebra, parts);
  const Index output_floats = floats_in(algebra, shape.outputs);
  const Index chunk_items = min(max(sizes_for(algebra).chunk_floats / winograd.points() /
                                        (item_floats + pixels * output_floats),
                                    ceil_div(sizes_for(algebra).least_chunk_terms, pixels)),
                                ceil_div(shape.items, parts));

  std::vector<Index> row_offsets;
  for (Index tap = 0; tap < padded.taps(); ++tap) {
    const Index offset = padded.shift(padded.tap_at(tap)).pixel * pixel_floats;
    for (Index c = 0; c < layout.inputs; ++c)
      row_offsets.push_back(offset + c * element_floats(algebra));
  }
  row_offsets.resize(row_offsets.size() + kTileRows);  // for the last tile to overhang
  std::vector<Term> terms;
  for (Index i = 0; i < chunk_items * pixels; ++i) {
    const Index origin = padded.origin(padded.target_at(i % pixels)).pixel;
    terms.push_back({i / pixels * item_floats + origin * pixel_floats, i});
  }

  float* const partials = recorder.scratch(layout.count());
  recorder.add(WeightGradientJob{product, winograd, padded,
                                 panels_for(algebra, chunk_items * pixels, shape.outputs),
                                 chunk_items, shares, recorder.constant(row_offsets),
                                 recorder.constant(terms), layout, partials},
               {kernels().weight_gradient, shape.groups * parts * shares,
                work_of(shape, algebra) + 1, variant_of(algebra, winograd)},
               {});
  return {layout, partials};
}

}  // namespace caffe::cpu
