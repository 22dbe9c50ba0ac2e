#include "caffe/neuron.hpp"

namespace caffe {

// x times the normal distribution function, or times its approximation by tanh. The two differ only
// in their coefficients, so the loops have no branch and use vectors. At a distance d from zero:
//   power = exp(-polynomial(d)),  t = 1 / (1 + a power + b d),  tail = t power polynomial(t)
struct GELU {
  CAFFE_KERNEL;
  Array<float, 3> exponent;
  float of_power, of_distance, density;
  Array<float, 5> series;

  struct Gate {
    float value, slope;
  };

  CAFFE_INLINE Gate gate(float x) const {
    const float d = fabsf(x),
                power = expf(-d * (exponent[0] + d * (exponent[1] + d * exponent[2])));
    const float t = 1 / (1 + of_power * power + of_distance * d);
    const float tail =
        t * power *
        (series[0] + t * (series[1] + t * (series[2] + t * (series[3] + t * series[4]))));
    return {x < 0 ? tail : 1 - tail,
            power * density + tail * t * exponent[0] + tail * t * d * d * (3 * exponent[2])};
  }

  CAFFE_INLINE float value(float x) const { return x * gate(x).value; }
  CAFFE_INLINE float slope(float x) const {
    const Gate own = gate(x);
    return own.value + x * own.slope;
  }

#ifndef CAFFE_DEVICE_CODE
  static GELU from(const Params& layer) {
    constexpr float kPeak = 0.39894228f;  // of the normal density
    if (layer.message("gelu_param").flag("approximate"))
      return {{4 * kPeak, 0, 4 * kPeak * 0.044715f}, 1, 0, 0, {1}};
    // Formula 26.2.17 of Abramowitz and Stegun, which is within 7.5e-8.
    Array<float, 5> series{0.31938153f, -0.35656378f, 1.7814779f, -1.821256f, 1.3302744f};
    for (float& coefficient : series.items) coefficient *= kPeak;
    return {{0, 0.5f, 0}, 0, 0.2316419f, kPeak, series};
  }
#endif
};

REGISTER_NEURON_LAYER(GELU);

}  // namespace caffe
