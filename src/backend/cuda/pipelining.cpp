#include "backend/cuda/pipelining.hpp"

#include "backend/cuda/kernel/pipelined_products.hpp"
#include "caffe/error.hpp"

namespace caffe::cuda {
namespace {

constexpr PipelinedTile kSquare{128, 128}, kTall{128, 64}, kWide{64, 128};
// A part of a weight gradient needs this many pixels to be worth its share of the partial sums.
constexpr Index kLeastTermsInPart = 256;

// More are taken by each operand's remainder in float32, and by sizes that are not constants.
int registers(const Recorder& recorder, const GpuOptions& options) {
  return options.tf32 && !recorder.any_size() ? 128 : 256;
}

Index blocks(PipelinedTile tile, Index rows, Index columns) {
  return ceil_div(rows, tile.rows) * ceil_div(columns, tile.columns);
}

// How many blocks the GPU runs at once.
Index filling(const Recorder& recorder, PipelinedTile tile, const GpuOptions& options) {
  const GpuProperties& gpu = options.target;
  return gpu.multiprocessors *
         gpu.resident_blocks(tile.shared_bytes(), registers(recorder, options));
}

// Quaternions lose their 8-multiplication form here, so they have to be wider to gain.
bool is_wide(const Convolution& shape, const GpuProperties& gpu) {
  return has_tf32(gpu) && gpu.shared_bytes >= kSquare.shared_bytes() &&
         min(shape.inputs, shape.outputs) >= (shape.filter.quaternion ? 128 : 32);
}

template <class Product>
void record(Recorder& recorder, const Product& product, PipelinedTile tile,
            const GpuOptions& options) {
  const std::string entry =
      text("multiply_pipelined<", uses_tf32(options), ", caffe::cuda::PipelinedTile{", tile.rows,
           ", ", tile.columns, "}>");
  recorder.add(PipelinedJob<Product>{product}, {},
               {.entry = entry,
                .blocks = BlockPlace::count(product, tile.rows, tile.columns),
                .shared_bytes = tile.shared_bytes(),
                .registers = registers(recorder, options),
                .alone = true,
                .variant = text(precision_of(options), ", ", tile.rows, 'x', tile.columns)});
}

Index phase_count(const Window& window, int a) {
  return window.transposed && window.axes[a].dilation == 1
             ? min(window.axes[a].stride, window.target_size(a))
             : 1;
}

Index phase_count(const Window& window) {
  return phase_count(window, 0) * phase_count(window, 1) * phase_count(window, 2);
}

}  // namespace

bool suits_pipelining(const Correlation& product, bool any_size, const GpuProperties& gpu) {
  constexpr Index kMostPhases = 16;
  const Convolution& shape = product.shape;
  const Index phases = phase_count(shape.window), rows = pixels_to_suit(shape, any_size) / phases;
  const auto& axes = shape.window.axes;
  return is_wide(shape, gpu) &&
         axes[0].kernel + axes[1].kernel + axes[2].kernel <= PipelinedCorrelation::kMostTapBits &&
         phases <= kMostPhases &&
         product.source.group(0, shape.source_channels()).has_aligned_quads() &&
         rows >= 4 * kTall.rows &&
         2 * shape.groups * blocks(kTall, rows, shape.target_channels()) >= gpu.multiprocessors;
}

bool suits_pipelining(const WeightGradient& product, bool any_size, const GpuProperties& gpu) {
  const Convolution& shape = product.shape;
  const Index most_parts = pixels_to_suit(shape, any_size) / kLeastTermsInPart;
  return is_wide(shape, gpu) && product.input.group(0, shape.inputs).has_aligned_quads() &&
         product.output_gradient.group(0, shape.outputs).has_aligned_quads() &&
         2 * most_parts * shape.groups *
                 blocks(kSquare, shape.window.taps() * shape.inputs, shape.outputs) >=
             gpu.multiprocessors;
}

void record_pipelined(Recorder& recorder, const Correlation& product, PackedWeights layout,
                      const GpuOptions& options) {
  const Window& window = product.shape.window;
  for (Index phase = 0; phase < phase_count(window); ++phase) {
    const Coordinates first = Window::unflatten(phase, phase_count(window, 0),
                                                phase_count(window, 1), phase_count(window, 2));
    PipelinedCorrelation job{product, layout, {}, {}};
    for (int a = 0; a < kSpatialAxes; ++a) {
      const Axis& axis = window.axes[a];
      const Index step = window.transposed && axis.dilation == 1 ? axis.stride : 1,
                  tap = (first[a] + axis.pad) % step;
      job.targets[a] = {first[a], ceil_div(window.target_size(a) - first[a], step), step};
      job.taps[a] = {tap, ceil_div(max(axis.kernel - tap, 0), step), step};
    }
    const bool fills_squares = !recorder.any_size() &&
                               round_up(job.columns(), 128) == round_up(job.columns(), 64) &&
                               job.groups() * blocks(kSquare, job.rows(), job.columns()) >=
                                   filling(recorder, kSquare, options);
    record(recorder, job, fills_squares ? kSquare : kTall, options);
  }
}

Backend::Partials record_pipelined(Recorder& recorder, const WeightGradient& product,
                                   const GpuOptions& options) {
  PipelinedWeightGradient pipelined{
      {product, PartialSums::of(product.shape, Algebra::kReal, 1), nullptr}};
  const PipelinedTile tile = pipelined.columns() <= 64 ? kTall
                             : pipelined.rows() <= 64  ? kWide
                                                       : kSquare;
  const Index parts = filling(recorder, tile, options) /
                      (pipelined.groups() * blocks(tile, pipelined.rows(), pipelined.columns()));
  pipelined.job.layout.parts =
      max(min(parts, pixels_to_suit(product.shape, recorder.any_size()) / kLeastTermsInPart), 1);
  pipelined.job.partials = recorder.scratch(pipelined.job.layout.count());
  record(recorder, pipelined, tile, options);
  return {pipelined.job.layout, pipelined.job.partials, false};
}

}  // namespace caffe::cuda
