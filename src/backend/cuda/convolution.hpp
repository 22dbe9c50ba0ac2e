#pragma once

#include "caffe/recorder.hpp"

namespace caffe::cuda {

void record_correlation(Recorder& recorder, const Correlation& product, const GpuOptions& options);
Backend::Partials record_weight_gradient(Recorder& recorder, const WeightGradient& product,
                                         const GpuOptions& options);

}  // namespace caffe::cuda
