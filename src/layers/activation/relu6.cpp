#include "caffe/neuron.hpp"

namespace caffe {

struct ReLU6 {
  CAFFE_KERNEL;
  float negative_slope;

  CAFFE_INLINE float value(float x) const {
    return min(max(x, 0.f) + negative_slope * min(x, 0.f), 6.f);
  }
  CAFFE_INLINE float slope(float x) const { return value(x) >= 6 ? 0 : x > 0 ? 1 : negative_slope; }

#ifndef CAFFE_DEVICE_CODE
  static ReLU6 from(const Params& layer) {
    return {layer.message("relu6_param").real("negative_slope")};
  }
#endif
};

REGISTER_NEURON_LAYER(ReLU6);

}  // namespace caffe
