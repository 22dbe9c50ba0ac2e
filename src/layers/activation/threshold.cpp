#include "caffe/neuron.hpp"

namespace caffe {

struct Threshold {
  CAFFE_KERNEL;
  float threshold;

  CAFFE_INLINE float value(float x) const { return x > threshold; }

#ifndef CAFFE_DEVICE_CODE
  static Threshold from(const Params& layer) {
    return {layer.message("threshold_param").real("threshold")};
  }
#endif
};

REGISTER_NEURON_LAYER(Threshold);

}  // namespace caffe
