#include "caffe/neuron.hpp"

namespace caffe {

struct AbsVal {
  CAFFE_KERNEL;

  CAFFE_INLINE float value(float x) const { return fabsf(x); }
  CAFFE_INLINE float slope(float x) const { return float(x > 0) - float(x < 0); }
};

REGISTER_NEURON_LAYER(AbsVal);

}  // namespace caffe
