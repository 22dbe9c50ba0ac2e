#include "caffe/neuron.hpp"

namespace caffe {

struct TanH {
  CAFFE_KERNEL;

  CAFFE_INLINE float value(float x) const { return hyperbolic_tangent(x); }
  CAFFE_INLINE float slope_from_output(float y) const { return 1 - y * y; }
};

REGISTER_NEURON_LAYER(TanH);

}  // namespace caffe
