#include "backend/cpu/real_products.hpp"

#include <algorithm>
#include <optional>

#include "backend/cpu/planning.hpp"
#include "backend/cpu/real_kernels.hpp"
#include "caffe/shape.hpp"

namespace caffe::cpu {
namespace {

const RealKernels& real_kernels() {
#ifdef __x86_64__
  if (instruction_set() == InstructionSet::kAvx512) return kAvx512RealKernels;
  if (instruction_set() == InstructionSet::kAvx2) return kAvx2RealKernels;
#endif
  return kBaselineRealKernels;
}

// The kernels may write a result twice, so they must not read what they write.
std::optional<PlainEpilogue> plain_epilogue(const Epilogue& to, ChannelAffine affine,
                                            Index channels) {
  const Tensor<float>& first = to.tensor;
  const auto is_alike = [&](const Input& other) {
    return !other.data ||
           (other.data != first.data && other.channel_stride == 1 &&
            other.pixel_stride == first.pixel_stride && other.item_stride == first.item_stride);
  };
  if (first.channel_stride != 1 || to.signs.data || to.gating_signs.data ||
      to.rectifier.kind == Rectifier::kWholeQuaternion || !is_alike(to.addend) ||
      !is_alike(to.gating_outputs))
    return {};
  return PlainEpilogue{first.data,   to.addend.data, to.gating_outputs.data, affine,
                       to.rectifier, channels,       first.item_stride,      first.pixel_stride};
}

bool is_flat_image(const Window& window) {
  return window.axes[0].input == 1 && window.axes[0].output == 1 && window.axes[0].kernel == 1 &&
         window.axes[1].dilation == 1 && window.axes[2].dilation == 1;
}

// Makes each class's terms runs.
std::vector<Run> join_into_runs(WindowTables& tables, Index step) {
  std::vector<Run> runs;
  for (PixelClass& c : tables.classes) {
    const Index first = std::ssize(runs);
    for (Index i = c.first_term; i < c.first_term + c.terms; ++i) {
      const Term& term = tables.terms[i];
      Run* const last = std::ssize(runs) > first ? &runs.back() : nullptr;
      if (last && term.offset == last->offset + last->count * step &&
          term.row == last->row + last->count) {
        ++last->count;
      } else {
        runs.push_back({term.offset, term.row, 1});
      }
    }
    c.first_term = first, c.terms = std::ssize(runs) - first;
  }
  return runs;
}

Index squares_in(const Convolution& shape, Index side) {
  const auto& axes = shape.window.axes;
  return shape.items * ceil_div(axes[1].output, side) * ceil_div(axes[2].output, side);
}

// Cycles, where side 1 is the direct product. With few pixels, fetching the weights takes longest.
double cost_of_squares(const Convolution& shape, Index side, int threads) {
  constexpr double kTermsOfOverhead = 6, kInputCost = 3, kOutputCost = 2.5, kBytesInCycle = 7;
  const double points = side == 1 ? 9 : (side + 2) * (side + 2), lanes = kernels().lanes;
  const double inputs = double(shape.inputs), vectors = ceil_div(shape.outputs, kernels().lanes);
  const double transforms =
      kInputCost * inputs / lanes + (kOutputCost + kTermsOfOverhead / 2) * vectors;
  const double rows = max(squares_in(shape, side), 4);
  const double arithmetic = rows * points * (inputs * vectors / 2 + (side > 1) * transforms);
  const double fetching = points * inputs * vectors * lanes * 4 / kBytesInCycle;
  return max(arithmetic / threads, fetching) + min(arithmetic / threads, fetching) / 4;
}

}  // namespace

bool record_squares(Recorder& recorder, const Correlation& product, int threads) {
  const Convolution& shape = product.shape;
  const auto& [planes, rows, columns] = shape.window.axes.items;
  const auto target = plain_epilogue(product.target, product.affine, shape.outputs);
  const auto suits = [](const Axis& axis) { return axis.kernel == 3 && axis.stride == 1; };
  if (!product.only_infers || !target || shape.window.transposed || shape.groups > 1 ||
      !is_flat_image(shape.window) || !suits(rows) || !suits(columns) ||
      product.source.channel_stride != 1 || shape.inputs < kernels().lanes)
    return false;
  const Index side = std::ranges::min(
      {1, 2, 4}, {}, [&](Index candidate) { return cost_of_squares(shape, candidate, threads); });
  if (side == 1) return record_direct(recorder, product, threads);

  const Index points = (side + 2) * (side + 2), squares = squares_in(shape, side);
  const Panels panels = panels_for(Algebra::kReal, points * shape.inputs, shape.outputs);
  const float* const weights = pack_weights(recorder, product,
                                            {.algebra = Algebra::kReal,
                                             .winograd = {3},
                                             .point_slots = side + 2,
                                             .square_side = side,
                                             .panels = panels});
  // Threads that share a chunk each transform it, which is less than fetching all the weights.
  Index chunks = ceil_div(squares, SquaresJob::kMostSquares);
  const bool shares_chunks =
      chunks < threads && panels.count() >= threads && panels.size() > kChunkFloats;
  if (!shares_chunks) chunks = min(round_up(chunks, threads), squares);
  const Index shares = min(ceil_div(threads, chunks), panels.count());
  recorder.add(SquaresJob{product.source, *target, rows, columns, panels, weights, side,
                          shape.items, chunks, shares},
               {real_kernels().squares, chunks * shares, work_of(shape, Algebra::kReal),
                side == 2 ? "2 x 2" : "4 x 4"},
               {});
  return true;
}

bool record_direct(Recorder& recorder, const Correlation& product, int threads) {
  const Convolution& shape = product.shape;
  const Window& window = shape.window;
  const Index channels = shape.source_channels();
  const auto target = plain_epilogue(product.target, product.affine, shape.target_channels());
  if (!target) return false;
  const Panels panels =
      panels_for(Algebra::kReal, window.taps() * channels, shape.target_channels());
  const float* const weights =
      pack_weights(recorder, product,
                   {.algebra = Algebra::kReal, .point_slots = window.taps(), .panels = panels});
  Input source = product.source;
  source.channels = channels;
  WindowTables tables = tabulate(window, channels, source.channel_stride, source.pixel_stride);
  const std::vector<Run> runs = join_into_runs(tables, source.channel_stride);

  // Where the weights outweigh the sources, each thread fetches only its share of them.
  const Index source_floats = shape.items * window.sources() * channels;
  const bool shares_panels = panels.size() > source_floats && panels.size() > kChunkFloats;
  const Index least = ceil_div(source_floats, kLargestChunkFloats / 2);
  constexpr Index kPiecesForBalance = 4, kLeastRows = 16 * kTileRows;
  const Index balanced =
      min(kPiecesForBalance * threads, shape.items * window.targets() / kLeastRows);
  const Index wanted = shares_panels ? least : round_up(max(least, balanced), threads);
  Index chunks = min(wanted, shape.items);
  // Pixels near a border fill their tiles only across items.
  if (std::ssize(tables.targets) < kTileRows * std::ssize(tables.classes))
    chunks = min(chunks, ceil_div(shape.items, kTileRows));
  const bool is_volume = window.axes[0].input > 1 || window.axes[0].output > 1;
  const Index most_bands =
      is_volume || chunks < shape.items ? 1 : max(window.target_size(1) / kTileRows, 1);
  const std::vector<Band> bands =
      cut_into_bands(window, std::clamp(wanted / shape.items, Index(1), most_bands), tables);
  const Index pieces = shape.groups * chunks * std::ssize(bands);
  const Index shares = pieces % threads == 0 ? 1 : min(Index(threads), panels.count());
  recorder.add(DirectJob{source,
                         *target,
                         panels,
                         weights,
                         {shape.items, shape.groups, chunks, std::ssize(bands), shares},
                         recorder.constant(bands),
                         recorder.constant(tables.classes),
                         recorder.constant(tables.targets),
                         recorder.constant(runs)},
               {real_kernels().direct, pieces * shares,
                work_of(shape, Algebra::kReal) + shape.items * window.targets() * panels.floats},
               {});
  return true;
}

bool record_depthwise(Recorder& recorder, const Correlation& product) {
  const Convolution& shape = product.shape;
  const auto& [planes, rows, columns] = shape.window.axes.items;
  const auto target = plain_epilogue(product.target, product.affine, shape.groups);
  if (!target || shape.window.transposed || !is_flat_image(shape.window) ||
      product.source.channel_stride != 1 || shape.groups < max(kernels().lanes / 2, 4) ||
      (columns.kernel != 3 && columns.kernel != 5) || columns.stride > 2 ||
      columns.pad > DepthwiseJob::most_pad(int(columns.kernel), int(columns.stride)))
    return false;
  // A tile costs about as much as two more targets, and the last may overlap its neighbour.
  const Index width = std::ranges::min(DepthwiseJob::kWidths.items, {}, [&](Index tile) {
    return tile > columns.output ? Shape::kMaxCount : ceil_div(columns.output, tile) * (tile + 2);
  });
  const Index units = shape.items * rows.output;
  recorder.add(DepthwiseJob{product.source, *target, rows, columns, product.weights, width},
               {real_kernels().depthwise, units, units * columns.output * shape.groups}, {});
  return true;
}

bool record_max_pool(Recorder& recorder, Index items, Axis rows, Axis columns, Input source,
                     const Epilogue& to) {
  const auto target = plain_epilogue(to, {}, source.channels);
  const auto has_gap = [](const Axis& x) {
    return x.inputs_of(0).count * x.inputs_of(x.output - 1).count == 0;
  };
  if (!target || source.channel_stride != 1 || source.channels < 4 || has_gap(rows) ||
      has_gap(columns) || columns.kernel > MaxPoolJob::kWidest)
    return false;
  const Index units = items * rows.output;
  recorder.add(MaxPoolJob{source, *target, rows, columns},
               {real_kernels().max_pool, units, units * columns.output * source.channels}, {});
  return true;
}

}  // namespace caffe::cpu
