// Products of real weights whose epilogue is plain. Each returns false if it does not apply.
#pragma once

#include "caffe/kernel/convolution.hpp"
#include "caffe/recorder.hpp"

namespace caffe::cpu {

bool record_squares(Recorder& recorder, const Correlation& product, int threads);
bool record_direct(Recorder& recorder, const Correlation& product, int threads);
// The product's weights are by tap, then channel.
bool record_depthwise(Recorder& recorder, const Correlation& product);
bool record_max_pool(Recorder& recorder, Index items, Axis rows, Axis columns, Input source,
                     const Epilogue& to);

}  // namespace caffe::cpu
