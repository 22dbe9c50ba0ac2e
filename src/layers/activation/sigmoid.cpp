#include "caffe/neuron.hpp"

namespace caffe {

struct Sigmoid {
  CAFFE_KERNEL;

  CAFFE_INLINE float value(float x) const { return sigmoid(x); }
  CAFFE_INLINE float slope_from_output(float y) const { return y * (1 - y); }
};

REGISTER_NEURON_LAYER(Sigmoid);

}  // namespace caffe
