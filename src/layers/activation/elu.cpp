#include "caffe/neuron.hpp"

namespace caffe {

struct ELU {
  CAFFE_KERNEL;
  float alpha;

  CAFFE_INLINE float value(float x) const { return max(x, 0.f) + alpha * (expf(min(x, 0.f)) - 1); }
  CAFFE_INLINE float slope(float x) const { return (x > 0 ? 1 : alpha) * expf(min(x, 0.f)); }

#ifndef CAFFE_DEVICE_CODE
  static ELU from(const Params& layer) { return {layer.message("elu_param").real("alpha")}; }
#endif
};

REGISTER_NEURON_LAYER(ELU);

}  // namespace caffe
