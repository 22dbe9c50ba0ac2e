#pragma once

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
    check_bottoms(bottom);

    shape_.window = read_window(conv, spatial);
    shape_.window.transposed = is_transposed();
    read_output_padding(conv, spatial);
    read_product(conv, is_quaternion());
    Shape kernel;
    for (int a = kSpatialAxes - spatial; a < kSpatialAxes; ++a)
      kernel.push_back(shape_.window.axes[a].kernel);

    const Index width = is_quaternion() ? 4 : 1, inputs = input[axis_] / width;
    const auto [groups, outputs] = divide_channels(conv, inputs);
    require(groups > 0 && inputs > 0 && inputs % groups == 0 && outputs % groups == 0, "group ",
            groups, " must divide the bottom's ", inputs, is_quaternion() ? " quaternion" : "",
            " channels and num_output ", outputs);
    const Shape weights = (is_transposed() ? Shape{inputs, width * outputs / groups}
                                           : Shape{outputs, width * inputs / groups})
                              .followed_by(kernel);
    weights.validate();
    create_weights(conv, weights, width * outputs);
    shape_.groups = groups;
    shape_.inputs = weights[1];
    shape_.outputs = width * weights[0] / groups;
    shape_.filter = {is_quaternion(), weights[1], weights.count(1), weights.count(2)};
    // The transposed product conjugates the weights, and this undoes it.
    shape_.filter.conjugated = is_quaternion() && is_transposed();
    weights_ = weights;
  }

  void reshape(const Blobs& bottom, const Blobs& top) override {
    const Shape& input = bottom[0]->shape();
    const int spatial = weights_.axes() - 2;
    require(input.axes() == axis_ + 1 + spatial &&
                input[axis_] == shape_.groups * shape_.source_channels(),
            "a bottom of shape ", input, " does not fit weights of shape ", weights_);
    check_bottoms(bottom);

    const Shape output =
        input.slice(0, axis_)
            .followed_by({shape_.groups * shape_.target_channels()})
            .followed_by(fit_window(shape_.window, input.slice(axis_ + 1), output_padding_));
    for (const BlobPtr& blob : top) blob->reshape(output, {is_quaternion() && axis_ == 1});
    shape_.items = input.count(0, axis_);
    set_operation({shape_, axis_ == 1});
  }

 protected:
  struct Channels {
    Index groups, outputs;
  };
  virtual Channels divide_channels(const Params& conv, Index /*inputs*/) const {
    return {conv.integer("group"), num_output(conv)};
  }

  virtual void create_weights(const Params& conv, const Shape& weights, Index biases) {
    QuaternionFans fans = QuaternionFans::of(weights);
    if (is_quaternion() && is_transposed()) {
      const float groups = float(conv.integer("group"));
      fans = {fans.out / groups, fans.in * groups, fans.component_stride};
    }
    create_parameters(conv, weights, fans, is_quaternion() ? "qhe" : "constant", biases);
  }

  Shape weights_;

 private:
  virtual bool is_quaternion() const { return false; }
  virtual bool is_transposed() const { return false; }

  void check_bottoms(const Blobs& bottom) const {
    for (const BlobPtr& blob : bottom) {
      require(blob->shape() == bottom[0]->shape(),
              "the bottoms have different shapes: ", bottom[0]->shape(), " and ", blob->shape());
      if (!is_quaternion()) continue;
      axis_ == 1 ? blob->require_quaternions() : require_quaternion_channels(blob->shape(), axis_);
    }
  }

  void read_output_padding(const Params& conv, int spatial) {
    if (!conv.has("output_padding")) return;
    require(is_transposed(), "output_padding is for Deconvolution and QuaternionDeconvolution");
    output_padding_ = spatial_sizes(conv, "output_padding", "output_padding", spatial, 0);
    for (int a = 0; a < spatial; ++a) {
      const Axis& axis = shape_.window.axes[kSpatialAxes - spatial + a];
      require(output_padding_[a] < max(axis.stride, axis.dilation), "output_padding ",
              output_padding_[a], " must be less than the stride or the dilation");
    }
  }

  int axis_ = 1;
  Shape output_padding_;
  Convolution shape_;
};

}  // namespace caffe
