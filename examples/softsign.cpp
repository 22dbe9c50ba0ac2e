// A plug-in layer: y = scale * x / (1 + |x|), for the CPU and the GPU.
#include "caffe/neuron.hpp"

namespace example {

struct Softsign {
  CAFFE_KERNEL;
  float scale;

  CAFFE_INLINE float value(float x) const { return scale * x / (1 + fabsf(x)); }
  CAFFE_INLINE float slope(float x) const { return scale / ((1 + fabsf(x)) * (1 + fabsf(x))); }

#ifndef CAFFE_DEVICE_CODE
  static Softsign from(const caffe::Params& layer) {
    const caffe::Params& own = layer.message("plugin_param");
    return {own.has("real") ? own.real("real") : 1};
  }
#endif
};

REGISTER_NEURON_LAYER(Softsign);

}  // namespace example
