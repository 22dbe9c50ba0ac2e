// Divides a convolution among threads and builds the kernels' tables.
#include "cpu/convolution.hpp"

#include <algorithm>
#include <utility>

#include "cpu/kernels.hpp"

namespace caffe::cpu {
namespace {

// What a chunk's operands may take up and still stay in the second-level cache.
constexpr Index kChunkFloats = 32 << 10, kLargestChunkFloats = 128 << 10;

const Kernels& kernels() {
#ifdef __x86_64__
  if (instruction_set() == InstructionSet::kAvx512) return kAvx512Kernels;
  if (instruction_set() == InstructionSet::kAvx2) return kAvx2Kernels;
#endif
  return kBaselineKernels;
}

Algebra algebra_for(const Convolution& shape) {
  return shape.has_whole_quaternions() ? Algebra::kQuaternion : Algebra::kReal;
}

Index floats_in(Algebra algebra, Index channels) {
  return elements(algebra, channels) * element_floats(algebra);
}

// Panels of nearly equal width, none wider than the registers allow.
Panels panels_for(Algebra algebra, Index rows, Index channels) {
  const Index lanes = kernels().lanes, vectors = ceil_div(floats_in(algebra, channels), lanes);
  return {rows, vectors * lanes,
          ceil_div(vectors, ceil_div(vectors, kernels().most_vectors)) * lanes};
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

// Roughly the cycles of one of a convolution's three products.
Index work_of(const Convolution& shape, Algebra algebra) {
  const auto& axes = shape.window.axes;
  return shape.items * shape.groups * axes[0].output * axes[1].output * axes[2].output *
         shape.window.taps() * elements(algebra, shape.inputs) *
         ceil_div(floats_in(algebra, shape.outputs), kernels().lanes) / 2;
}

}  // namespace

float* thread_scratch(Index floats) {
  thread_local std::shared_ptr<void> memory;
  thread_local Index capacity = 0;
  if (floats > capacity) memory = allocate_host(4 * floats), capacity = floats;
  return static_cast<float*>(memory.get());
}

void record_correlation(Recorder& recorder, const Correlation& given, int threads) {
  const Correlation product = by_pixel_if_pointwise(given);
  const Convolution& shape = product.shape;
  const Window& window = shape.window;
  const Algebra algebra = algebra_for(shape);
  const Index channels = elements(algebra, shape.source_channels());
  const Panels panels = panels_for(algebra, window.taps() * channels, shape.target_channels());

  const float* const weights = recorder.once(packing_key(product), [&] {
    float* const packed = recorder.scratch(shape.groups * panels.size());
    recorder.add(PackWeightsJob{shape, algebra, panels, product.weights, packed},
                 {kernels().pack_weights,
                  shape.groups * panels.count() * ceil_div(channels, PackWeightsJob::kBlock),
                  shape.groups * panels.size()},
                 {});
    return packed;
  });

  // Reals are read where they lie. Quaternions are mixed into a channels-last copy.
  const WindowTables tables =
      algebra == Algebra::kReal
          ? tabulate(window, channels, product.source.channel_stride, product.source.pixel_stride)
          : tabulate(window, channels, 8, 8 * channels);

  // Each chunk reads all the weights, so large weights call for large chunks.
  const Index item_floats = window.sources() * floats_in(algebra, shape.source_channels());
  const Index budget = std::clamp(panels.size(), kChunkFloats, kLargestChunkFloats);
  const Index wanted = round_up(ceil_div(shape.items * item_floats, budget), threads);
  Index chunk_items = ceil_div(shape.items, wanted);
  // Pixels near a border fill their tiles only across items.
  if (std::ssize(tables.targets) < kTileRows * std::ssize(tables.classes)) {
    chunk_items = lesser(round_up(chunk_items, kTileRows), ceil_div(shape.items, threads));
  }
  const Index chunks = shape.groups * ceil_div(shape.items, chunk_items);
  const Index shares = ceil_div(threads, chunks);

  Correlation without_weights = product;
  without_weights.weights = nullptr;
  recorder.add(CorrelationJob{without_weights, algebra, panels, weights, chunk_items, shares,
                              std::ssize(tables.classes), recorder.constant(tables.classes),
                              recorder.constant(tables.targets), recorder.constant(tables.terms)},
               {kernels().correlate, chunks * shares, work_of(shape, algebra)}, {});
}

Backend::Partials record_weight_gradient(Recorder& recorder, const WeightGradient& given,
                                         int threads) {
  const WeightGradient product = by_pixel_if_pointwise(given);
  const Convolution& shape = product.shape;
  const Algebra algebra = algebra_for(shape);
  Window padded = shape.window;
  for (Axis& axis : padded.axes.items) axis.input += 2 * std::exchange(axis.pad, 0);
  const Index pixels = padded.targets(), pixel_floats = floats_in(algebra, shape.inputs);
  const Index item_floats = padded.sources() * pixel_floats;

  // Parts of the batch each have their own sums, which pays only if each has much to add up.
  constexpr Index kLeastTermsInPart = 128;
  const Index tasks = ceil_div(threads, shape.groups);
  const Index parts =
      std::clamp(shape.items * pixels / kLeastTermsInPart, Index(1), lesser(tasks, shape.items));
  const Index shares = ceil_div(tasks, parts);
  const PartialSums layout = PartialSums::of(shape, algebra, parts);
  const Index output_floats = floats_in(algebra, shape.outputs);
  const Index chunk_items = lesser(greater(kChunkFloats / (item_floats + pixels * output_floats),
                                           ceil_div(kLeastTermsInPart, pixels)),
                                   ceil_div(shape.items, parts));

  std::vector<Index> row_offsets;
  for (Index tap = 0; tap < padded.taps(); ++tap) {
    const Index offset = padded.shift(padded.tap_at(tap)).pixel * pixel_floats;
    for (Index c = 0; c < layout.inputs; ++c)
      row_offsets.push_back(offset + c * element_floats(algebra));
  }
  std::vector<Term> terms;
  for (Index i = 0; i < chunk_items * pixels; ++i) {
    const Index origin = padded.origin(padded.target_at(i % pixels)).pixel;
    terms.push_back({i / pixels * item_floats + origin * pixel_floats, i});
  }

  float* const partials = recorder.scratch(layout.count());
  recorder.add(
      WeightGradientJob{product, padded, panels_for(algebra, chunk_items * pixels, shape.outputs),
                        chunk_items, shares, recorder.constant(row_offsets),
                        recorder.constant(terms), layout, partials},
      {kernels().weight_gradient, shape.groups * parts * shares, work_of(shape, algebra) + 1}, {});
  return {layout, partials};
}

}  // namespace caffe::cpu
