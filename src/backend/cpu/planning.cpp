#include "backend/cpu/planning.hpp"

#include <algorithm>
#include <utility>

namespace caffe::cpu {

const Kernels& kernels() {
#ifdef __x86_64__
  if (instruction_set() == InstructionSet::kAvx512) return kAvx512Kernels;
  if (instruction_set() == InstructionSet::kAvx2) return kAvx2Kernels;
#endif
  return kBaselineKernels;
}

float* thread_scratch(Index floats) {
  thread_local std::shared_ptr<void> memory;
  thread_local Index capacity = 0;
  if (floats > capacity) memory = allocate_host(4 * floats), capacity = floats;
  return static_cast<float*>(memory.get());
}

Index floats_in(Algebra algebra, Index channels) {
  return elements(algebra, channels) * element_floats(algebra);
}

bool has_wide_panels(Algebra algebra) { return kernels().lanes == element_floats(algebra); }

Panels panels_for(Algebra algebra, Index rows, Index channels) {
  const Index lanes = kernels().lanes, vectors = ceil_div(floats_in(algebra, channels), lanes);
  const Index most = kernels().most_vectors << has_wide_panels(algebra);
  return {rows, vectors * lanes, ceil_div(vectors, ceil_div(vectors, most)) * lanes};
}

const float* pack_weights(Recorder& recorder, const Correlation& product, PackWeightsJob job) {
  const std::string form{char('0' + job.winograd.taps), char('0' + job.square_side)};
  return recorder.once(packing_key(product) + form, [&] {
    job.shape = product.shape.of_any_size();
    job.weights = product.weights;
    job.packed = recorder.scratch(job.shape.groups * job.panels.size());
    const Index blocks =
        ceil_div(elements(job.algebra, job.shape.source_channels()), PackWeightsJob::kBlock);
    recorder.add(job,
                 {kernels().pack_weights, job.shape.groups * job.panels.count() * blocks,
                  job.shape.groups * job.panels.size()},
                 {});
    return job.packed;
  });
}

std::vector<Band> cut_into_bands(const Window& window, Index count, WindowTables& tables) {
  const Index width = window.target_size(2), rows = window.targets() / width;
  const Index source_rows = window.sources() / window.source_size(2);
  const std::vector<PixelClass> whole = std::exchange(tables.classes, {});
  std::vector<Band> bands;
  for (Index i = 0; i < count; ++i) {
    const Index begin = rows * i / count, end = rows * (i + 1) / count;
    const Index first_class = std::ssize(tables.classes);
    for (const PixelClass& c : whole) {
      const auto first = tables.targets.begin() + c.first_target;
      const auto at = [&](Index row) {
        return std::ranges::lower_bound(first, first + c.targets, row * width, {}, &Target::pixel) -
               tables.targets.begin();
      };
      if (at(end) > at(begin))
        tables.classes.push_back({at(begin), at(end) - at(begin), c.first_term, c.terms});
    }
    const auto source = [&](Index row, Index tap) {
      return window.origin({0, row, 0}).at[1] + window.shift({0, tap, 0}).at[1];
    };
    const Index last_tap = window.axes[1].kernel - 1;
    const Index least =
        i == 0 ? 0
               : std::clamp(min(source(begin, 0), source(begin, last_tap)), Index(0), source_rows);
    const Index most = i == count - 1
                           ? source_rows
                           : std::clamp(max(source(end - 1, 0), source(end - 1, last_tap)) + 1,
                                        least, source_rows);
    bands.push_back({first_class, std::ssize(tables.classes) - first_class, (end - begin) * width,
                     least, most - least});
  }
  return bands;
}

Index work_of(const Convolution& shape, Algebra algebra) {
  const auto& axes = shape.window.axes;
  return shape.items * shape.groups * axes[0].output * axes[1].output * axes[2].output *
         shape.window.taps() * elements(algebra, shape.inputs) *
         ceil_div(floats_in(algebra, shape.outputs), kernels().lanes) / 2;
}

}  // namespace caffe::cpu
