#include "caffe/layer.hpp"

namespace caffe {

struct AbsoluteDifference {
  CAFFE_KERNEL;
  const float *a, *b;
  CAFFE_INLINE float operator()(Index i) const { return fabsf(a[i] - b[i]); }
};

struct SignOfDifference {
  CAFFE_KERNEL;
  const float *a, *b, *loss_weight;
  float scale;
  float* to;

  CAFFE_INLINE void operator()(Index i) const {
    to[i] = (a[i] > b[i] ? 1.f : a[i] < b[i] ? -1.f : 0.f) * (*loss_weight * scale);
  }
};

}  // namespace caffe

#ifndef CAFFE_DEVICE_CODE

#include "layers/loss/comparison.hpp"

namespace caffe {

// By default the total is divided by the items, as in EuclideanLoss.
class L1LossLayer : public ComparisonLossLayer {
 public:
  void reshape(const Blobs& bottom, const Blobs& top) override {
    require_same_items(*bottom[0], *bottom[1]);
    top[0]->reshape({});
  }

  void forward(Recorder& recorder, const Ports& ports) const override {
    const Port &a = ports.bottom[0], &b = ports.bottom[1];
    recorder.sum(a.count(), AbsoluteDifference{a.data, b.data},
                 StoreScaled{ports.top[0].data, factor(recorder, ports)});
  }

  void backward(Recorder& recorder, const Ports& ports) const override {
    for (int i = 0; i < 2; ++i) {
      const Port& own = ports.bottom[i];
      if (!own.wants_gradient) continue;
      recorder.map(own.count(),
                   SignOfDifference{own.data, ports.bottom[1 - i].data, ports.top[0].diff,
                                    factor(recorder, ports), own.diff});
    }
  }

 private:
  float factor(Recorder& recorder, const Ports& ports) const {
    return scale(recorder, ports, ports.bottom[0].count(), "BATCH_SIZE");
  }
};

REGISTER_LAYER_CLASS(L1Loss);

}  // namespace caffe

#endif
