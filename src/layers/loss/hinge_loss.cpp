#include "layers/loss/classes.hpp"

namespace caffe {

struct Margins {
  CAFFE_KERNEL;
  const float* scores;
  Labels labels;
  bool squared;

  CAFFE_INLINE float sign(Index i) const {
    return labels[quotient(i, labels.classes)] == modulo(i, labels.classes) ? -1 : 1;
  }
  CAFFE_INLINE float violation(Index i) const { return max(1 + sign(i) * scores[i], 0.f); }
  CAFFE_INLINE float operator()(Index i) const {
    return violation(i) * (squared ? violation(i) : 1);
  }
};

struct HingeGradient {
  CAFFE_KERNEL;
  Margins margins;
  const float* loss_weight;
  float scale;
  float* to;

  CAFFE_INLINE void operator()(Index i) const {
    const float violation = margins.violation(i);
    to[i] =
        *loss_weight * scale * margins.sign(i) * (margins.squared ? 2 * violation : violation > 0);
  }
};

#ifndef CAFFE_DEVICE_CODE

class HingeLossLayer : public LabelledLossLayer {
 public:
  void forward(Recorder& recorder, const Ports& ports) const override {
    recorder.map(axis_.positions, CheckLabels{labels(ports), check_labels(recorder, axis_)});
    recorder.sum(ports.bottom[0].count(), margins(ports),
                 StoreScaled{ports.top[0].data, per_item()});
  }

  void backward(Recorder& recorder, const Ports& ports) const override {
    const Port& scores = ports.bottom[0];
    if (!scores.wants_gradient) return;
    recorder.map(scores.count(),
                 HingeGradient{margins(ports), ports.top[0].diff, per_item(), scores.diff}, 1, 16);
  }

 private:
  Margins margins(const Ports& ports) const {
    return {ports.bottom[0].data, labels(ports),
            params().message("hinge_loss_param").string("norm") == "L2"};
  }
};

REGISTER_LAYER_CLASS(HingeLoss);

#endif

}  // namespace caffe
