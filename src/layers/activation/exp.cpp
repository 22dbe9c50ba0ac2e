#include "caffe/neuron.hpp"

namespace caffe {

struct Exp {
  CAFFE_KERNEL;
  float scale, shift;

  CAFFE_INLINE float value(float x) const { return expf(scale * x + shift); }
  CAFFE_INLINE float slope_from_output(float y) const { return y * scale; }

#ifndef CAFFE_DEVICE_CODE
  static Exp from(const Params& layer) {
    const Params& own = layer.message("exp_param");
    const float base = own.real("base");
    require(base == -1 || (base > 0), "base must be positive, or -1 for e, not ", base);
    const float log_base = base == -1 ? 1 : logf(base);
    return {own.real("scale") * log_base, own.real("shift") * log_base};
  }
#endif
};

REGISTER_NEURON_LAYER(Exp);

}  // namespace caffe
