#include "caffe/neuron.hpp"

namespace caffe {

struct Log {
  CAFFE_KERNEL;
  float scale, shift, factor;

  CAFFE_INLINE float value(float x) const { return factor * logf(scale * x + shift); }
  CAFFE_INLINE float slope(float x) const { return factor * scale / (scale * x + shift); }

#ifndef CAFFE_DEVICE_CODE
  static Log from(const Params& layer) {
    const Params& own = layer.message("log_param");
    const float base = own.real("base");
    require(base == -1 || (base > 0 && base != 1),
            "base must be positive and not 1, or -1 for e, not ", base);
    const float log_base = base == -1 ? 1 : logf(base);
    return {own.real("scale"), own.real("shift"), 1 / log_base};
  }
#endif
};

REGISTER_NEURON_LAYER(Log);

}  // namespace caffe
