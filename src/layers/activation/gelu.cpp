#include "caffe/neuron.hpp"

namespace caffe {

// x times the normal distribution function, or times its approximation by tanh.
struct GELU {
  CAFFE_KERNEL;
  bool approximate;

  struct Gate {
    float value, slope;
  };

  // Both forms take one exponential. The exact one is formula 26.2.17 of Abramowitz and Stegun,
  // which is within 7.5e-8.
  CAFFE_INLINE Gate gate(float x) const {
    constexpr float kLinear = 1.59576912f, kCubic = 0.044715f * kLinear;
    const float distance = fabsf(x), square = x * x;
    const float power = expf(approximate ? -distance * (kLinear + kCubic * square) : -square / 2);
    const float t = 1 / (1 + (approximate ? power : 0.2316419f * distance));
    const float series =
        0.31938153f + t * (-0.35656378f + t * (1.7814779f + t * (-1.821256f + t * 1.3302744f)));
    const float density = 0.39894228f * power;
    const float tail = t * (approximate ? power : density * series);
    return {x < 0 ? tail : 1 - tail,
            approximate ? tail * t * kLinear + tail * t * (3 * kCubic) * x * x : density};
  }

  CAFFE_INLINE float value(float x) const { return x * gate(x).value; }
  CAFFE_INLINE float slope(float x) const {
    const Gate own = gate(x);
    return own.value + x * own.slope;
  }

#ifndef CAFFE_DEVICE_CODE
  static GELU from(const Params& layer) {
    return {layer.message("gelu_param").flag("approximate")};
  }
#endif
};

REGISTER_NEURON_LAYER(GELU);

}  // namespace caffe
