#include "caffe/layer.hpp"

namespace caffe {

struct SquaredDifference {
  CAFFE_KERNEL;
  const float *a, *b;
  CAFFE_INLINE float operator()(Index i) const { return (a[i] - b[i]) * (a[i] - b[i]); }
};

struct ScaledDifference {
  CAFFE_KERNEL;
  const float *a, *b, *loss_weight;
  float scale;
  float* to;
  CAFFE_INLINE void operator()(Index i) const { to[i] = (a[i] - b[i]) * (*loss_weight * scale); }
};

#ifndef CAFFE_DEVICE_CODE

class EuclideanLossLayer : public Layer {
 public:
  LayerTraits traits() const override { return {.bottoms = {2, 2}, .loss = true}; }

  void reshape(const Blobs& bottom, const Blobs& top) override {
    require_same_items(*bottom[0], *bottom[1]);
    per_item_ = 1 / float(max(bottom[0]->shape().size_or_one(0), 1));
    top[0]->reshape({});
  }

  void forward(Recorder& recorder, const Ports& ports) const override {
    const Port &a = ports.bottom[0], &b = ports.bottom[1];
    recorder.sum(a.count(), SquaredDifference{a.data, b.data},
                 StoreScaled{ports.top[0].data, per_item_ / 2});
  }

  void backward(Recorder& recorder, const Ports& ports) const override {
    for (int i = 0; i < 2; ++i) {
      const Port &own = ports.bottom[i], &other = ports.bottom[1 - i];
      if (!own.wants_gradient) continue;
      recorder.map(own.count(),
                   ScaledDifference{own.data, other.data, ports.top[0].diff, per_item_, own.diff});
    }
  }

 private:
  float per_item_ = 1;
};

REGISTER_LAYER_CLASS(EuclideanLoss);

#endif

}  // namespace caffe
