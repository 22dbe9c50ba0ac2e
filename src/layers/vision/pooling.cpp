#include "caffe/ops/pool.hpp"
#include "layers/window_params.hpp"

namespace caffe {

class PoolingLayer : public Layer {
 public:
  TypeTraits type_traits() const override { return {.keeps_channel_order = true}; }
  LayerTraits traits() const override { return {.tops = {1, is_max() ? 2 : 1}}; }

  void setup(const Blobs&, const Blobs&) override {
    if (method() == Pool::Method::kRandomDraw) create_cursor();
  }

  void reshape(const Blobs& bottom, const Blobs& top) override {
    const Shape& input = bottom[0]->shape();
    require_images(input);
    if (is_quaternion()) bottom[0]->require_quaternions();

    const Shape stride = spatial_sizes(pooling(), "stride", "stride", 2, 1);
    const Shape pad = spatial_sizes(pooling(), "pad", "pad", 2, 0);
    const bool global = pooling().flag("global_pooling");
    require(!global || !(pooling().has("kernel_size") || pooling().has("kernel_h") ||
                         pooling().has("kernel_w") || stride.count() > 1 || pad != Shape{0, 0}),
            "global_pooling takes no kernel size, stride or padding");
    const Shape kernel =
        global ? input.slice(2) : spatial_sizes(pooling(), "kernel_size", "kernel", 2);

    const auto operation = std::make_shared<Pool>(method(), input, kernel, stride, pad,
                                                  pooling().string("round_mode") == "CEIL");
    operation->cursor = cursor();
    operation_ = operation;
    Meaning meaning = bottom[0]->meaning();
    meaning.quaternions |= is_quaternion();
    meaning.unflattened = {};
    for (const BlobPtr& blob : top) {
      blob->reshape({input[0], input[1], operation->rows.output, operation->columns.output},
                    meaning);
    }
  }

  OperatorPtr lower() const override { return operation_; }

 private:
  virtual bool is_quaternion() const { return false; }
  const Params& pooling() const { return params().message("pooling_param"); }
  bool is_max() const { return pooling().string("pool") == "MAX"; }

  Pool::Method method() const {
    if (pooling().string("pool") == "AVE") return Pool::Method::kAverage;
    if (is_max()) return is_quaternion() ? Pool::Method::kLargestQuaternion : Pool::Method::kMax;
    require(!is_quaternion(), "quaternions are pooled by MAX or AVE");
    return phase() == Phase::kTrain ? Pool::Method::kRandomDraw : Pool::Method::kExpectedDraw;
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
