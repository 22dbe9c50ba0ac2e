#include "caffe/neuron.hpp"

namespace caffe {

inline constexpr float kMishSaturated = 20;  // from here on the tanh is 1

// x tanh(log(1 + e)) for e = exp(x). The tanh is n / (n + 2) for n = e (e + 2), so one exp serves.
struct Mish {
  CAFFE_KERNEL;

  CAFFE_INLINE float value(float x) const {
    const float e = expf(min(x, kMishSaturated)), n = e * (e + 2);
    return x * (n / (n + 2));
  }
  CAFFE_INLINE float slope(float x) const {
    const float capped = min(x, kMishSaturated), e = expf(capped), n = e * (e + 2);
    return (n + 4 * capped * e * (e + 1) / (n + 2)) / (n + 2);
  }
};

REGISTER_NEURON_LAYER(Mish);

}  // namespace caffe
