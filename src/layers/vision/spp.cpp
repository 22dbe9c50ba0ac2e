#include "caffe/layer.hpp"
#include "caffe/ops/pool.hpp"

namespace caffe {

// Spatial pyramid pooling: level l pools into 2^l by 2^l bins, and the levels are concatenated.
class SPPLayer : public Layer {
 public:
  OperatorTraits operator_traits() const override { return {.workspace = items_ * length_}; }

  void reshape(const Blobs& bottom, const Blobs& top) override {
    const Params& own = params().message("spp_param");
    const Shape& input = bottom[0]->shape();
    require_images(input);
    const Index height = own.integer("pyramid_height");
    require(height >= 1 && height <= 16, "pyramid_height must be 1 to 16, not ", height);
    require(own.string("pool") != "STOCHASTIC", "a pyramid is pooled by MAX or AVE");
    const auto method = own.string("pool") == "MAX" ? Pool::Method::kMax : Pool::Method::kAverage;
    levels_.clear();
    items_ = input[0], length_ = 0;
    for (Index bins = 1; bins < 1 << height; bins *= 2) {
      const Shape kernel{ceil_div(input[2], bins), ceil_div(input[3], bins)};
      const Shape pad{(kernel[0] * bins - input[2] + 1) / 2, (kernel[1] * bins - input[3] + 1) / 2};
      const Pool pool(method, input, kernel, kernel, pad, true);
      levels_.push_back({pool, {items_, input[1], pool.rows.output, pool.columns.output}, length_});
      length_ += levels_.back().shape.count(1);
    }
    top[0]->reshape(height == 1 ? levels_[0].shape : Shape{items_, length_});
  }

  void forward(Recorder& recorder, const Ports& ports) const override {
    for (const Level& level : levels_) {
      const Index length = level.shape.count(1);
      float* const pooled = recorder.scratch(items_ * length);
      level.pool.forward(
          recorder, {ports.bottom, {{level.shape, pooled, nullptr}}, {}, workspace(ports, level)});
      recorder.copy_rows(items_, length,
                         {pooled, length, ports.top[0].data + level.start, length_});
    }
  }

  void backward(Recorder& recorder, const Ports& ports) const override {
    const Port& bottom = ports.bottom[0];
    if (!bottom.wants_gradient) return;
    for (const Level& level : levels_) {
      const Index length = level.shape.count(1);
      float* const gradient = recorder.scratch(items_ * length);
      recorder.copy_rows(items_, length,
                         {ports.top[0].diff + level.start, length_, gradient, length});
      Port share = bottom;
      if (level.start > 0) share.diff = recorder.scratch(bottom.count());
      level.pool.backward(
          recorder, {{share}, {{level.shape, nullptr, gradient}}, {}, workspace(ports, level)});
      if (level.start > 0) recorder.add(bottom.count(), bottom.diff, share.diff, bottom.diff);
    }
  }

 private:
  struct Level {
    Pool pool;
    Shape shape;
    Index start;  // within an item of the top
  };

  float* workspace(const Ports& ports, const Level& level) const {
    return ports.workspace + items_ * level.start;
  }

  std::vector<Level> levels_;
  Index items_ = 0, length_ = 0;
};

REGISTER_LAYER_CLASS(SPP);

}  // namespace caffe
