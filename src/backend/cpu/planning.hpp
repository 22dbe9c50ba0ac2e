// What the recording of each kind of product needs.
#pragma once

#include "backend/cpu/kernels.hpp"
#include "caffe/recorder.hpp"

namespace caffe::cpu {

// What a chunk's operands may take up and still stay in the second-level cache.
inline constexpr Index kChunkFloats = 32 << 10, kLargestChunkFloats = 128 << 10;

const Kernels& kernels();

Index floats_in(Algebra algebra, Index channels);

// As kHasWidePanels in tile.hpp.
bool has_wide_panels(Algebra algebra);

// Panels of nearly equal width, none wider than the registers allow.
Panels panels_for(Algebra algebra, Index rows, Index channels);

// `job` needs no shape, weights or result.
const float* pack_weights(Recorder& recorder, const Correlation& product, PackWeightsJob job);

// Cuts an item's targets into runs of whole rows, and regroups the tables' classes by run. A
// volume must be left whole.
std::vector<Band> cut_into_bands(const Window& window, Index count, WindowTables& tables);

// Roughly the cycles of one of a convolution's three products.
Index work_of(const Convolution& shape, Algebra algebra);

}  // namespace caffe::cpu
