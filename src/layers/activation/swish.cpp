#include "caffe/neuron.hpp"

namespace caffe {

struct Swish {
  CAFFE_KERNEL;
  float beta;

  CAFFE_INLINE float value(float x) const { return x * sigmoid(beta * x); }
  CAFFE_INLINE float slope(float x) const {
    const float gate = sigmoid(beta * x);
    return gate * (1 + beta * x * (1 - gate));
  }

#ifndef CAFFE_DEVICE_CODE
  static Swish from(const Params& layer) { return {layer.message("swish_param").real("beta")}; }
#endif
};

REGISTER_NEURON_LAYER(Swish);

}  // namespace caffe
