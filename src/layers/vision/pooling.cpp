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
    const int spatial = input.axes() - 2;
    require(spatial >= 1 && spatial <= kSpatialAxes && input.count(2) > 0,
            "the bottom must be (items, channels, height, width), or have a length or a volume in "
            "place of the last two, not ",
            input);
    if (is_quaternion()) bottom[0]->require_quaternions();

    const Shape stride = sizes("stride", "stride", spatial, 1),
                pad = sizes("pad", "pad", spatial, 0);
    const bool global = pooling().flag("global_pooling");
    require(!global || !(pooling().has("kernel_size") || pooling().has("kernel_h") ||
                         pooling().has("kernel_w") || pooling().has("kernel_d") ||
                         stride.count() > 1 || pad != Shape(spatial, 0)),
            "global_pooling takes no kernel size, stride or padding");
    const Shape kernel = global ? input.slice(2) : sizes("kernel_size", "kernel", spatial);

    const auto axes =
        fit_pooling(method(), input, kernel, stride, pad, pooling().string("round_mode") == "CEIL");
    if (spatial == kSpatialAxes) {
      operation_ = std::make_shared<VolumePool>(method(), axes, input.count(0, 2), cursor());
    } else {
      const auto pool = std::make_shared<Pool>(method(), axes[0], axes[1], input.count(0, 2));
      pool->cursor = cursor();
      operation_ = pool;
    }
    Shape output = input.slice(0, 2);
    for (int a = 0; a < spatial; ++a) output.push_back(axes[a].output);
    Meaning meaning = bottom[0]->meaning();
    meaning.quaternions |= is_quaternion();
    meaning.unflattened = {};
    for (const BlobPtr& blob : top) blob->reshape(output, meaning);
  }

  OperatorPtr lower() const override { return operation_; }

 private:
  virtual bool is_quaternion() const { return false; }
  const Params& pooling() const { return params().message("pooling_param"); }
  bool is_max() const { return pooling().string("pool") == "MAX"; }

  Shape sizes(const std::string& field, const std::string& stem, int axes,
              Index fallback = -1) const {
    const std::string depth = stem + "_d";
    require(axes == kSpatialAxes || !pooling().has(depth), depth,
            " needs a bottom with 3 spatial axes, not ", axes);
    const Shape plane = spatial_sizes(pooling(), field, stem, min(axes, 2), fallback);
    if (axes < kSpatialAxes) return plane;
    const Index size = pooling().has(depth)   ? pooling().integer(depth)
                       : pooling().has(field) ? plane[0]
                                              : fallback;
    require(size >= 0, depth, " is missing");
    require_window_size(depth, size, fallback == 0);
    return Shape{size}.followed_by(plane);
  }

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
