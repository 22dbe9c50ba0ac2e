#include "caffe/neuron.hpp"

namespace caffe {

REGISTER_NEURON_LAYER(TanH);

}  // namespace caffe
