#pragma once

#include "caffe/recorder.hpp"

namespace caffe::cpu {

void record_correlation(Recorder& recorder, const Correlation& product, int threads);
Backend::Partials record_weight_gradient(Recorder& recorder, const WeightGradient& product,
                                         int threads);

}  // namespace caffe::cpu
