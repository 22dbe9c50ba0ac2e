#include "layers/vision/convolution.hpp"

namespace caffe {

// A Convolution whose group is the bottom's channels, unless it gives another.
class DepthwiseConvolutionLayer : public ConvolutionLayer {
  Channels divide_channels(const Params& conv, Index inputs) const override {
    return {conv.has("group") ? conv.integer("group") : inputs, num_output(conv)};
  }
};

// One filter for each channel, whatever group and num_output say.
class ConvolutionDepthwiseLayer : public ConvolutionLayer {
  Channels divide_channels(const Params&, Index inputs) const override { return {inputs, inputs}; }
};

REGISTER_LAYER_CLASS(DepthwiseConvolution);
REGISTER_LAYER_CLASS(ConvolutionDepthwise);

}  // namespace caffe
