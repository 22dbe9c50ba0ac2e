#include "caffe/ops/pool.hpp"
#include "layers/window_params.hpp"

namespace caffe {

class PoolingLayer : public Layer {
 public:
  LayerTraits traits() const override { return {.tops = {1, is_max() ? 2 : 1}}; }

  void reshape(const Blobs& bottom, const Blobs& top) override {
    const Shape& input = bottom[0]->shape();
    require(input.axes() == 4 && input.count(2) > 0,
            "the bottom must be (items, channels, height, width), not ", input);
    if (is_quaternion()) bottom[0]->require_quaternions();
    require(pooling().string("pool") != "STOCHASTIC", "STOCHASTIC pooling is not supported");
    // The position of each maximum is kept as a float.
    require(!is_max() || input.count(2) <= 1 << 24,
            "MAX pooling takes images of up to 2^24 pixels");

    const Shape stride = spatial_sizes(pooling(), "stride", "stride", 2, 1);
    const Shape pad = spatial_sizes(pooling(), "pad", "pad", 2, 0);
    const bool global = pooling().flag("global_pooling");
    require(!global || !(pooling().has("kernel_size") || pooling().has("kernel_h") ||
                         pooling().has("kernel_w") || stride.count() > 1 || pad != Shape{0, 0}),
            "global_pooling takes no kernel size, stride or padding");
    const Shape kernel =
        global ? input.slice(2) : spatial_sizes(pooling(), "kernel_size", "kernel", 2);

    Axis axes[2];
    for (int a = 0; a < 2; ++a) {
      axes[a] = {input[2 + a], 0, kernel[a], stride[a], pad[a]};
      axes[a].output = windows(axes[a], pad != Shape{0, 0});
      require(axes[a].output > 0, "a window of ", kernel, " does not fit the bottom, of shape ",
              input);
    }
    Meaning meaning = bottom[0]->meaning();
    meaning.quaternions |= is_quaternion();
    meaning.unflattened = {};
    for (const BlobPtr& blob : top) {
      blob->reshape({input[0], input[1], axes[0].output, axes[1].output}, meaning);
    }
    const Pool::Method method = !is_max()         ? Pool::Method::kAverage
                                : is_quaternion() ? Pool::Method::kLargestQuaternion
                                                  : Pool::Method::kMax;
    operation_ = std::make_shared<Pool>(method, axes[0], axes[1], input.count(0, 2));
  }

  OperatorPtr lower() const override { return operation_; }

 private:
  virtual bool is_quaternion() const { return false; }
  const Params& pooling() const { return params().message("pooling_param"); }
  bool is_max() const { return pooling().string("pool") == "MAX"; }

  // Caffe rounds up, and drops a last window that starts in the padding.
  Index windows(const Axis& axis, bool padded) const {
    require(axis.pad < axis.kernel, "pad must be less than the kernel size");
    const bool ceil = pooling().string("round_mode") == "CEIL";
    const Index room = axis.input + 2 * axis.pad - axis.kernel + (ceil ? axis.stride - 1 : 0);
    if (room < 0) return 0;
    const Index last = room / axis.stride;
    return padded && last * axis.stride >= axis.input + axis.pad ? last : last + 1;
  }

  OperatorPtr operation_;
};

// MAX keeps the whole quaternion of largest norm. AVE is the study's equation 15.
class QuaternionPoolingLayer : public PoolingLayer {
  bool is_quaternion() const override { return true; }
};

REGISTER_LAYER_CLASS(Pooling);
REGISTER_LAYER_CLASS(QuaternionPooling);

}  // namespace caffe
