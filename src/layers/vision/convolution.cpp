#include "layers/product.hpp"
#include "layers/window_params.hpp"

namespace caffe {

class ConvolutionLayer : public ProductLayer {
 public:
  LayerTraits traits() const override { return {{1, Arity::kAny}, {1, Arity::kAny}}; }

  void setup(const Blobs& bottom, const Blobs& top) override {
    require(bottom.size() == top.size(), "each bottom needs one top");
    const Params& conv = params().message("convolution_param");
    const Shape& input = bottom[0]->shape();
    axis_ = input.axis(conv.integer("axis"));
    const int spatial = input.axes() - axis_ - 1;
    require(spatial <= kSpatialAxes, "at most 3 axes may follow the channels, but the bottom is ",
            input);
    check_bottoms(bottom);

    const Shape kernel = spatial_sizes(conv, "kernel_size", "kernel", spatial);
    const Shape stride = spatial_sizes(conv, "stride", "stride", spatial, 1);
    const Shape pad = spatial_sizes(conv, "pad", "pad", spatial, 0);
    const Shape dilation = spatial_sizes(conv, "dilation", "dilation", spatial, 1);
    for (int a = 0; a < spatial; ++a) {
      shape_.window.axes[kSpatialAxes - spatial + a] = {0,         0,      kernel[a],
                                                        stride[a], pad[a], dilation[a]};
    }

    const Index groups = conv.integer("group"), outputs = num_output(conv);
    const Index width = is_quaternion() ? 4 : 1, inputs = input[axis_] / width;
    require(groups > 0 && inputs > 0 && inputs % groups == 0 && outputs % groups == 0, "group ",
            groups, " must divide the bottom's ", inputs, is_quaternion() ? " quaternion" : "",
            " channels and num_output ", outputs);
    const Shape weights = Shape{outputs, input[axis_] / groups}.followed_by(kernel);
    create_parameters(conv, weights, QuaternionFans::of(weights),
                      is_quaternion() ? "qhe" : "constant", width * outputs);
    shape_.groups = groups;
    shape_.inputs = weights[1];
    shape_.outputs = width * outputs / groups;
    shape_.filter = {is_quaternion(), weights[1], weights.count(1), weights.count(2)};
  }

  void reshape(const Blobs& bottom, const Blobs& top) override {
    const Shape& input = bottom[0]->shape();
    const int spatial = blobs()[0]->shape().axes() - 2;
    require(input.axes() == axis_ + 1 + spatial && input[axis_] == shape_.groups * shape_.inputs,
            "a bottom of shape ", input, " does not fit weights of shape ", blobs()[0]->shape());
    check_bottoms(bottom);

    Shape output = input;
    output[axis_] = shape_.groups * shape_.outputs;
    for (int a = 0; a < spatial; ++a) {
      Axis& axis = shape_.window.axes[kSpatialAxes - spatial + a];
      axis.input = input[axis_ + 1 + a];
      const Index reach = (axis.kernel - 1) * axis.dilation + 1;
      require(axis.input > 0 && reach <= axis.input + 2 * axis.pad, "the kernel spans ", reach,
              " pixels, more than the padded bottom of shape ", input, " has");
      output[axis_ + 1 + a] = axis.output = (axis.input + 2 * axis.pad - reach) / axis.stride + 1;
    }
    for (const BlobPtr& blob : top) blob->reshape(output, {is_quaternion() && axis_ == 1});
    shape_.items = input.count(0, axis_);
    operation_ = std::make_shared<Convolve>(shape_, axis_ == 1);
  }

 private:
  virtual bool is_quaternion() const { return false; }

  void check_bottoms(const Blobs& bottom) const {
    for (const BlobPtr& blob : bottom) {
      require(blob->shape() == bottom[0]->shape(),
              "the bottoms have different shapes: ", bottom[0]->shape(), " and ", blob->shape());
      if (!is_quaternion()) continue;
      axis_ == 1 ? blob->require_quaternions() : require_quaternion_channels(blob->shape(), axis_);
    }
  }

  int axis_ = 1;
  Convolution shape_;
};

// num_output counts quaternions, and each product is weight times input.
class QuaternionConvolutionLayer : public ConvolutionLayer {
  bool is_quaternion() const override { return true; }
};

REGISTER_LAYER_CLASS(Convolution);
REGISTER_LAYER_CLASS(QuaternionConvolution);

}  // namespace caffe
