#pragma once

#include "caffe/kernel/matrices.hpp"
#include "caffe/recorder.hpp"

namespace caffe::cpu {

void record_batched_product(Recorder& recorder, const BatchedProduct& product);

}  // namespace caffe::cpu
