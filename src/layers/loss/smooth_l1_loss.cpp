#include "caffe/layer.hpp"

namespace caffe {

struct SmoothL1Terms {
  CAFFE_KERNEL;
  const float *a, *b;
  const float *inside, *outside;  // weights, which may be null
  float steepness;                // sigma squared

  CAFFE_INLINE float difference(Index i) const { return weight(inside, i) * (a[i] - b[i]); }

  CAFFE_INLINE float operator()(Index i) const {
    const float d = fabsf(difference(i));
    return weight(outside, i) * (d * steepness < 1 ? steepness * d * d / 2 : d - 0.5f / steepness);
  }

  // With respect to a.
  CAFFE_INLINE float slope(Index i) const {
    return weight(outside, i) * weight(inside, i) * min(max(steepness * difference(i), -1.f), 1.f);
  }

  static CAFFE_INLINE float weight(const float* weights, Index i) {
    return weights ? weights[i] : 1;
  }
};

struct SmoothL1Gradient {
  CAFFE_KERNEL;
  SmoothL1Terms terms;
  const float* loss_weight;
  float scale;
  float* to;
  CAFFE_INLINE void operator()(Index i) const { to[i] = terms.slope(i) * (*loss_weight * scale); }
};

#ifndef CAFFE_DEVICE_CODE

class SmoothL1LossLayer : public Layer {
 public:
  LayerTraits traits() const override {
    return {.bottoms = {2, 4}, .loss = true, .differentiable_bottoms = 2};
  }

  void reshape(const Blobs& bottom, const Blobs& top) override {
    require(sigma() > 0, "sigma must be positive, not ", sigma());
    for (const BlobPtr& blob : bottom) require_same_items(*bottom[0], *blob);
    top[0]->reshape({});
  }

  void forward(Recorder& recorder, const Ports& ports) const override {
    recorder.sum(ports.bottom[0].count(), terms(ports),
                 StoreScaled{ports.top[0].data, per_item(ports)});
  }

  void backward(Recorder& recorder, const Ports& ports) const override {
    for (int i = 0; i < 2; ++i) {
      const Port& bottom = ports.bottom[i];
      if (!bottom.wants_gradient) continue;
      recorder.map(bottom.count(), SmoothL1Gradient{terms(ports), ports.top[0].diff,
                                                    per_item(ports) * (i ? -1 : 1), bottom.diff});
    }
  }

 private:
  float sigma() const { return params().message("smooth_l1_loss_param").real("sigma"); }
  static float per_item(const Ports& ports) {
    return 1 / float(max(ports.bottom[0].shape.size_or_one(0), 1));
  }

  SmoothL1Terms terms(const Ports& ports) const {
    const auto data = [&](size_t i) {
      return i < ports.bottom.size() ? ports.bottom[i].data : nullptr;
    };
    return {data(0), data(1), data(2), data(3), sigma() * sigma()};
  }
};

REGISTER_LAYER_CLASS(SmoothL1Loss);

#endif

}  // namespace caffe
