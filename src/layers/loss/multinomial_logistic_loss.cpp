#include "layers/loss/classes.hpp"

namespace caffe {

struct TrueClassProbability {
  CAFFE_KERNEL;
  const float* probabilities;
  Labels labels;

  CAFFE_INLINE float of(Index item) const {
    return max(probabilities[item * labels.classes + max(labels[item], 0)], kLogFloor);
  }
  CAFFE_INLINE float operator()(Index item) const { return -logf(of(item)); }
};

struct LogLossGradient {
  CAFFE_KERNEL;
  TrueClassProbability probability;
  const float* loss_weight;
  float scale;
  float* to;

  CAFFE_INLINE void operator()(Index, Index item, Index c) const {
    const Labels& labels = probability.labels;
    to[item * labels.classes + c] =
        c == labels[item] ? -*loss_weight * scale / probability.of(item) : 0;
  }
};

#ifndef CAFFE_DEVICE_CODE

class MultinomialLogisticLossLayer : public LabelledLossLayer {
 public:
  void forward(Recorder& recorder, const Ports& ports) const override {
    recorder.map(axis_.positions, CheckLabels{labels(ports), check_labels(recorder, axis_)});
    recorder.sum(axis_.positions, TrueClassProbability{ports.bottom[0].data, labels(ports)},
                 StoreScaled{ports.top[0].data, per_item()});
  }

  void backward(Recorder& recorder, const Ports& ports) const override {
    const Port& bottom = ports.bottom[0];
    if (!bottom.wants_gradient) return;
    recorder.map(
        Extent{1, axis_.positions, axis_.classes},
        LogLossGradient{{bottom.data, labels(ports)}, ports.top[0].diff, per_item(), bottom.diff});
  }
};

REGISTER_LAYER_CLASS(MultinomialLogisticLoss);

#endif

}  // namespace caffe
