#include "caffe/channelwise.hpp"

namespace caffe {

struct SquaredDeviations {
  CAFFE_KERNEL;
  Input values;
  const float* mean;

  template <int L>
  CAFFE_INLINE Pack<L> at(Index, Index item, Index pixel, Index c) const {
    const Pack<L> deviation =
        values.load<L>(item, pixel, c) - per_channel(mean, values.channels).load<L>(0, 0, c);
    return deviation * deviation;
  }
};

struct StoreChannelMean {
  CAFFE_KERNEL;
  float count;
  float* means;
  CAFFE_INLINE void operator()(Index, Index c, float total) const { means[c] = total / count; }
};

// Caffe keeps decayed sums of the statistics, and of their weights.
struct FinishVariance {
  CAFFE_KERNEL;
  float count, eps, decay;
  const float* mean;
  float *inverse_deviation, *mean_sum, *variance_sum, *weight_sum;

  CAFFE_INLINE void operator()(Index, Index c, float total) const {
    inverse_deviation[c] = 1 / sqrtf(total / count + eps);
    mean_sum[c] = decay * mean_sum[c] + mean[c];
    variance_sum[c] = decay * variance_sum[c] + total / greater(count - 1, 1.f);
    if (c == 0) *weight_sum = decay * *weight_sum + 1;
  }
};

struct StoredStatistics {
  CAFFE_KERNEL;
  float eps;
  const float *mean_sum, *variance_sum, *weight_sum;
  float *mean, *inverse_deviation;

  CAFFE_INLINE void operator()(Index c) const {
    const float scale = *weight_sum == 0 ? 0 : 1 / *weight_sum;
    mean[c] = scale * mean_sum[c];
    inverse_deviation[c] = 1 / sqrtf(scale * variance_sum[c] + eps);
  }
};

struct BatchNormGradient {
  CAFFE_KERNEL;
  Input output, gradient;
  const float *mean_gradient, *mean_product, *inverse_deviation;
  Tensor<float> to;

  template <int L>
  CAFFE_INLINE void at(Index item, Index pixel, Index c) const {
    const auto own = [&](const float* values) {
      return per_channel(values, to.channels).load<L>(0, 0, c);
    };
    const Pack<L> along = output.load<L>(item, pixel, c) * own(mean_product);
    to.store(
        item, pixel, c,
        (gradient.load<L>(item, pixel, c) - own(mean_gradient) - along) * own(inverse_deviation));
  }
};

#ifndef CAFFE_DEVICE_CODE

class BatchNormLayer : public Layer {
 public:
  LayerTraits traits() const override { return {.in_place = true, .learns = false}; }
  OperatorTraits operator_traits() const override {
    return {.any_layout = true, .workspace = channels_};
  }

  void setup(const Blobs& bottom, const Blobs&) override {
    channels_ = bottom[0]->shape().size_or_one(1);
    for (const Index size : {channels_, channels_, Index(1)}) add_blob({size});
  }

  void reshape(const Blobs& bottom, const Blobs& top) override {
    require(bottom[0]->shape().size_or_one(1) == channels_, "a bottom of shape ",
            bottom[0]->shape(), " does not have the layer's ", channels_, " channels");
    top[0]->reshape_like(*bottom[0]);
  }

  void forward(Recorder& recorder, const Ports& ports) const override {
    const Port& bottom = ports.bottom[0];
    const Input x = bottom.read_data();
    float *const mean = recorder.scratch(channels_), *const inverse_deviation = ports.workspace;
    float *const means = ports.param[0].data, *const variances = ports.param[1].data,
                 *const weights = ports.param[2].data;
    const float eps = own().real("eps");
    if (uses_stored()) {
      recorder.map(channels_,
                   StoredStatistics{eps, means, variances, weights, mean, inverse_deviation});
    } else {
      average(recorder, bottom, Elements{x}, mean);
      sum_channels(recorder, items(bottom), bottom.geometry(), 1, SquaredDeviations{x, mean},
                   FinishVariance{count(bottom), eps, own().real("moving_average_fraction"), mean,
                                  inverse_deviation, means, variances, weights});
    }
    const Output y = ports.top[0].write_data();
    map_pixels(recorder, items(bottom), bottom.geometry(), y.tensor,
               Affine{x, mean, inverse_deviation, nullptr, y});
  }

  void backward(Recorder& recorder, const Ports& ports) const override {
    const Port &bottom = ports.bottom[0], &top = ports.top[0];
    if (!bottom.wants_gradient) return;
    const Input dy = top.read_diff(), y = top.read_data();
    const Output dx = bottom.write_diff();
    if (uses_stored()) {
      return map_pixels(recorder, items(top), top.geometry(), dx.tensor,
                        Affine{dy, nullptr, ports.workspace, nullptr, dx});
    }
    float *const mean = recorder.scratch(channels_), *const product = recorder.scratch(channels_);
    average(recorder, top, Elements{dy}, mean);
    average(recorder, top, Elements{dy, y}, product);
    map_pixels(recorder, items(top), top.geometry(), dx.tensor,
               BatchNormGradient{y, dy, mean, product, ports.workspace, dx.tensor});
  }

 private:
  const Params& own() const { return params().message("batch_norm_param"); }
  bool uses_stored() const {
    return own().has("use_global_stats") ? own().flag("use_global_stats") : phase() == Phase::kTest;
  }
  static Index items(const Port& port) { return port.shape.size_or_one(0); }
  static float count(const Port& port) { return float(items(port) * port.shape.count(2)); }

  static void average(Recorder& recorder, const Port& port, Elements elements, float* means) {
    sum_channels(recorder, items(port), port.geometry(), 1, elements,
                 StoreChannelMean{count(port), means});
  }

  Index channels_ = 0;
};

REGISTER_LAYER_CLASS(BatchNorm);

#endif

}  // namespace caffe
