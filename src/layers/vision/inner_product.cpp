#include "layers/product.hpp"

namespace caffe {

class InnerProductLayer : public ProductLayer {
 public:
  void setup(const Blobs& bottom, const Blobs&) override {
    const Params& ip = params().message("inner_product_param");
    axis_ = bottom[0]->shape().axis(ip.integer("axis"));
    const Shape item = item_shape(*bottom[0]);
    inputs_ = item.count();
    require(inputs_ > 0, "the bottom, of shape ", bottom[0]->shape(), ", is empty");
    outputs_ = num_output(ip);
    transposed_ = ip.flag("transpose");
    pixels_ = item.count(1);
    read_product(ip, is_quaternion());
    create_parameters(ip, transposed_ ? Shape{inputs_, outputs_} : Shape{outputs_, inputs_},
                      {float(inputs_) / 4, float(outputs_), pixels_, transposed_}, default_filler(),
                      reals());
  }

  void reshape(const Blobs& bottom, const Blobs& top) override {
    const Shape& input = bottom[0]->shape();
    const Shape item = item_shape(*bottom[0]);
    const Index channels = item.size_or_one(0), pixels = item.count(1);
    require(
        input.axes() > axis_ && item.count() == inputs_ && (!is_quaternion() || pixels == pixels_),
        "a bottom of shape ", input, " does not fit weights of shape ", blobs()[0]->shape());
    top[0]->reshape(input.slice(0, axis_).followed_by({reals()}), {is_quaternion() && axis_ == 1});

    Convolution shape{input.count(0, axis_), 1, channels, reals(), {}, {}};
    shape.window.axes[2] = {pixels, 1, pixels};
    const Index step = transposed_ ? outputs_ : 1;
    shape.filter = {is_quaternion(), channels, transposed_ ? 1 : inputs_, pixels * step, step};
    set_operation({shape, axis_ == 1});
  }

 private:
  virtual bool is_quaternion() const { return false; }
  virtual std::string_view default_filler() const { return is_quaternion() ? "qhe" : "constant"; }
  Index reals() const { return is_quaternion() ? 4 * outputs_ : outputs_; }

  // Channels and pixels of one item, as they were before any Flatten.
  Shape item_shape(const Blob& bottom) const {
    const Shape& shape = axis_ == 1 ? bottom.shape_before_flatten() : bottom.shape();
    if (is_quaternion()) {
      if (axis_ == 1 && shape == bottom.shape()) bottom.require_quaternions();
      require_quaternion_channels(shape, axis_);
    }
    return shape.slice(axis_);
  }

  int axis_ = 1;
  Index inputs_ = 0, outputs_ = 0, pixels_ = 0;
  bool transposed_ = false;
};

// The study's equation 24: each output is a quaternion, the sum of weight times input.
class QFCLayer : public InnerProductLayer {
  bool is_quaternion() const override { return true; }
};

// The study's equation 25: each output is a real dot product, with quaternion initialisation.
class QIPLayer : public InnerProductLayer {
  std::string_view default_filler() const override { return "qhe"; }
};

REGISTER_LAYER_CLASS(InnerProduct);
REGISTER_LAYER_CLASS(QFC);
REGISTER_LAYER_CLASS(QIP);

}  // namespace caffe
