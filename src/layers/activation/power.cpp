#include "caffe/neuron.hpp"

namespace caffe {

struct Power {
  CAFFE_KERNEL;
  float power, scale, shift;

  CAFFE_INLINE float raised(float x, float exponent) const {
    const float base = scale * x + shift;
    return exponent == 1 ? base : exponent == 2 ? base * base : powf(base, exponent);
  }
  CAFFE_INLINE float value(float x) const { return raised(x, power); }
  CAFFE_INLINE float slope(float x) const {
    return power * scale == 0 ? 0 : power * scale * raised(x, power - 1);
  }

#ifndef CAFFE_DEVICE_CODE
  static Power from(const Params& layer) {
    const Params& own = layer.message("power_param");
    return {own.real("power"), own.real("scale"), own.real("shift")};
  }
#endif
};

REGISTER_NEURON_LAYER(Power);

}  // namespace caffe
