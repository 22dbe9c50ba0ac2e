#include "layers/vision/convolution.hpp"

namespace caffe {

// num_output counts quaternions, and each product is weight times input.
class QuaternionConvolutionLayer : public ConvolutionLayer {
  bool is_quaternion() const override { return true; }
};

class DeconvolutionLayer : public ConvolutionLayer {
  bool is_transposed() const override { return true; }
};

class QuaternionDeconvolutionLayer : public DeconvolutionLayer {
  bool is_quaternion() const override { return true; }
};

REGISTER_LAYER_CLASS(Convolution);
REGISTER_LAYER_CLASS(Deconvolution);
REGISTER_LAYER_CLASS(QuaternionConvolution);
REGISTER_LAYER_CLASS(QuaternionDeconvolution);

}  // namespace caffe
