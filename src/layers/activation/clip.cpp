#include "caffe/neuron.hpp"

namespace caffe {

struct Clip {
  CAFFE_KERNEL;
  float low, high;

  CAFFE_INLINE float value(float x) const { return min(max(x, low), high); }
  CAFFE_INLINE float slope(float x) const { return (x >= low) & (x <= high); }

#ifndef CAFFE_DEVICE_CODE
  static Clip from(const Params& layer) {
    const Params& own = layer.message("clip_param");
    require(own.has("min") && own.has("max") && own.real("min") <= own.real("max"),
            "clip_param needs a min and a max that is no less");
    return {own.real("min"), own.real("max")};
  }
#endif
};

REGISTER_NEURON_LAYER(Clip);

}  // namespace caffe
