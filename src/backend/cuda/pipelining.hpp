// Decides which products are large enough for the pipelined kernel, and records them.
#pragma once

#include "backend/cuda/tiling.hpp"
#include "caffe/recorder.hpp"

namespace caffe::cuda {

bool suits_pipelining(const Correlation& product, bool any_size, const GpuProperties& gpu);
bool suits_pipelining(const WeightGradient& product, bool any_size, const GpuProperties& gpu);

// `product` has its weights packed as reals.
void record_pipelined(Recorder& recorder, const Correlation& product, PackedWeights layout,
                      const GpuOptions& options);
Backend::Partials record_pipelined(Recorder& recorder, const WeightGradient& product,
                                   const GpuOptions& options);

}  // namespace caffe::cuda
