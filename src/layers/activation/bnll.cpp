#include "caffe/neuron.hpp"

namespace caffe {

struct BNLL {
  CAFFE_KERNEL;

  CAFFE_INLINE float value(float x) const { return softplus(x); }
  CAFFE_INLINE float slope(float x) const { return sigmoid(x); }
};

REGISTER_NEURON_LAYER(BNLL);

}  // namespace caffe
