#include "layers/loss/classes.hpp"

namespace caffe {

struct CrossEntropy {
  CAFFE_KERNEL;
  ClassAxis axis;
  const float* scores;
  Labels labels;
  FaultReporter fault;
  float* losses;

  template <class Team>
  CAFFE_INLINE void operator()(Index position, Team team) const {
    constexpr float kLeastProbability = 1.17549435e-38f;
    const SoftmaxOf softmax(scores, axis, position, team);
    if (team.rank != 0) return;
    const Index label = labels.checked(position, fault);
    losses[position] = label < 0 ? 0 : -logf(max(softmax[label], kLeastProbability));
  }
};

// Takes the softmax again instead of waiting for the forward pass's.
struct CrossEntropyGradient {
  CAFFE_KERNEL;
  ClassAxis axis;
  const float* scores;
  Labels labels;
  Divisor divisor;
  const float* loss_weight;
  float* gradient;

  template <class Team>
  CAFFE_INLINE void operator()(Index position, Team team) const {
    const Index label = labels[position];
    const float scale = label < 0 ? 0 : *loss_weight / divisor.value();
    const SoftmaxOf softmax(scores, axis, position, team);
    for (Index c = team.rank; c < axis.classes; c += team.size) {
      gradient[axis.offset(position, c)] = scale * (softmax[c] - float(c == label));
    }
  }
};

#ifndef CAFFE_DEVICE_CODE

class SoftmaxWithLossLayer : public Layer {
 public:
  LayerTraits traits() const override {
    return {.bottoms = {2, 2}, .tops = {1, 2}, .loss = true, .differentiable_bottoms = 1};
  }

  void reshape(const Blobs& bottom, const Blobs& top) override {
    axis_ = labelled_class_axis(bottom, params().message("softmax_param").integer("axis"));
    top[0]->reshape({});
    if (top.size() > 1) top[1]->reshape(bottom[0]->shape());
  }

  void forward(Recorder& recorder, const Ports& ports) const override {
    const float* const scores = ports.bottom[0].data;
    const Labels labels = labels_of(ports.bottom[1], axis_, loss());
    float* const losses = recorder.scratch(axis_.positions);
    map_positions(recorder, axis_,
                  CrossEntropy{axis_, scores, labels, check_labels(recorder, axis_), losses});
    recorder.sum(axis_.positions, Load{losses},
                 StoreMean{divisor(recorder, labels), ports.top[0].data});
    if (ports.top.size() > 1)
      map_positions(recorder, axis_, Probabilities{axis_, scores, ports.top[1].data});
  }

  void backward(Recorder& recorder, const Ports& ports) const override {
    const Port& scores = ports.bottom[0];
    if (!scores.wants_gradient) return;
    const Labels labels = labels_of(ports.bottom[1], axis_, loss());
    map_positions(recorder, axis_,
                  CrossEntropyGradient{axis_, scores.data, labels, divisor(recorder, labels),
                                       ports.top[0].diff, scores.diff});
  }

 private:
  const Params& loss() const { return params().message("loss_param"); }

  Divisor divisor(Recorder& recorder, const Labels& labels) const {
    return loss_divisor(recorder, loss(), "VALID", axis_, labels);
  }

  ClassAxis axis_{};
};

REGISTER_LAYER_CLASS(SoftmaxWithLoss);

#endif

}  // namespace caffe
