#include "caffe/neuron.hpp"
#include "layers/loss/classes.hpp"

namespace caffe {

struct BinaryCrossEntropy {
  CAFFE_KERNEL;
  const float* scores;
  Labels targets;

  CAFFE_INLINE float operator()(Index i) const {
    return targets.is_ignored(i) ? 0 : softplus(scores[i]) - scores[i] * targets.values[i];
  }
};

struct BinaryCrossEntropyGradient {
  CAFFE_KERNEL;
  const float* scores;
  Labels targets;
  Divisor divisor;
  const float* loss_weight;
  float* to;

  CAFFE_INLINE void operator()(Index i) const {
    const float error = sigmoid(scores[i]) - targets.values[i];
    to[i] = targets.is_ignored(i) ? 0 : error * (*loss_weight / divisor.value());
  }
};

#ifndef CAFFE_DEVICE_CODE

class SigmoidCrossEntropyLossLayer : public Layer {
 public:
  LayerTraits traits() const override {
    return {.bottoms = {2, 2}, .loss = true, .differentiable_bottoms = 1};
  }

  void reshape(const Blobs& bottom, const Blobs& top) override {
    require_same_items(*bottom[0], *bottom[1]);
    axis_ = {bottom[0]->count(), 1, bottom[0]->shape().count(1)};
    top[0]->reshape({});
  }

  void forward(Recorder& recorder, const Ports& ports) const override {
    const Labels targets = labels_of(ports.bottom[1], axis_, loss());
    recorder.sum(
        axis_.positions, BinaryCrossEntropy{ports.bottom[0].data, targets},
        StoreMean{loss_divisor(recorder, loss(), "BATCH_SIZE", axis_, targets), ports.top[0].data});
  }

  void backward(Recorder& recorder, const Ports& ports) const override {
    const Port& scores = ports.bottom[0];
    if (!scores.wants_gradient) return;
    const Labels targets = labels_of(ports.bottom[1], axis_, loss());
    const Divisor divisor = loss_divisor(recorder, loss(), "BATCH_SIZE", axis_, targets);
    recorder.map(
        axis_.positions,
        BinaryCrossEntropyGradient{scores.data, targets, divisor, ports.top[0].diff, scores.diff},
        1, 8);
  }

 private:
  const Params& loss() const { return params().message("loss_param"); }

  ClassAxis axis_{};
};

REGISTER_LAYER_CLASS(SigmoidCrossEntropyLoss);

#endif

}  // namespace caffe
