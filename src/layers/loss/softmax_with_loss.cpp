#include "layers/loss/classes.hpp"

namespace caffe {

// The class probabilities that a position should have.
struct SoftTarget {
  Index label, other;
  float on_label, on_other, on_all;

  CAFFE_INLINE float operator[](Index c) const {
    return on_all + (c == label ? on_label : 0) + (c == other ? on_other : 0);
  }
};

struct Softening {
  float smoothing;
  const float* mixtures;  // if given: for each position, another label and the first one's share

  CAFFE_INLINE bool is_none() const { return smoothing == 0 && !mixtures; }

  // A partner whose label is ignored, or is no class, gives up its share.
  CAFFE_INLINE SoftTarget of(Labels labels, Index position) const {
    const Index label = labels[position];
    labels.values = mixtures;
    const Index other = mixtures ? labels[2 * position] : -1;
    const float share = other < 0 ? 1 : mixtures[2 * position + 1];
    return {label, other, (1 - smoothing) * share, (1 - smoothing) * (1 - share),
            smoothing / float(labels.classes)};
  }
};

struct CrossEntropy {
  CAFFE_KERNEL;
  ClassAxis axis;
  const float* scores;
  Labels labels;
  Softening softening;
  FaultReporter fault;
  float* losses;

  template <class Team>
  CAFFE_INLINE void operator()(Index position, Team team) const {
    constexpr float kLeastProbability = 1.17549435e-38f;
    const SoftmaxOf softmax(scores, axis, position, team);
    float expected = 0;  // of the scores, less the largest
    if (!softening.is_none()) {
      const SoftTarget target = softening.of(labels, position);
      for (Index c = team.rank; c < axis.classes; c += team.size) {
        const float score = scores[axis.offset(position, c)] - softmax.largest;
        expected += target[c] > 0 ? target[c] * score : 0;
      }
      expected = team.sum(expected);
    }
    if (team.rank != 0) return;
    const Index label = labels.checked(position, fault);
    losses[position] = label < 0             ? 0
                       : softening.is_none() ? -logf(max(softmax[label], kLeastProbability))
                                             : -expected - logf(softmax.scale);
  }
};

// Takes the softmax again instead of waiting for the forward pass's.
struct CrossEntropyGradient {
  CAFFE_KERNEL;
  ClassAxis axis;
  const float* scores;
  Labels labels;
  Softening softening;
  Divisor divisor;
  const float* loss_weight;
  float* gradient;

  template <class Team>
  CAFFE_INLINE void operator()(Index position, Team team) const {
    const SoftTarget target = softening.of(labels, position);
    const float scale = target.label < 0 ? 0 : *loss_weight / divisor.value();
    const SoftmaxOf softmax(scores, axis, position, team);
    for (Index c = team.rank; c < axis.classes; c += team.size) {
      gradient[axis.offset(position, c)] = scale * (softmax[c] - target[c]);
    }
  }
};

#ifndef CAFFE_DEVICE_CODE

class SoftmaxWithLossLayer : public Layer {
 public:
  LayerTraits traits() const override {
    return {.bottoms = {2, 3}, .tops = {1, 2}, .loss = true, .differentiable_bottoms = 1};
  }

  void reshape(const Blobs& bottom, const Blobs& top) override {
    axis_ = labelled_class_axis(bottom, params().message("softmax_param").integer("axis"));
    const float smoothing = loss().real("label_smoothing");
    require(smoothing >= 0 && smoothing <= 1, "label_smoothing must be 0 to 1, not ", smoothing);
    require(bottom.size() < 3 || bottom[2]->shape() == Shape{axis_.positions, 2},
            "a third bottom holds another label and a share for each of the ", axis_.positions,
            " labels, but it has shape ", bottom.back()->shape());
    top[0]->reshape({});
    if (top.size() > 1) top[1]->reshape(bottom[0]->shape());
  }

  void forward(Recorder& recorder, const Ports& ports) const override {
    const float* const scores = ports.bottom[0].data;
    const Labels labels = labels_of(ports.bottom[1], axis_, loss());
    float* const losses = recorder.scratch(axis_.positions);
    map_positions(recorder, axis_,
                  CrossEntropy{axis_, scores, labels, softening(ports),
                               check_labels(recorder, axis_), losses});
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
                  CrossEntropyGradient{axis_, scores.data, labels, softening(ports),
                                       divisor(recorder, labels), ports.top[0].diff, scores.diff});
  }

 private:
  const Params& loss() const { return params().message("loss_param"); }

  Softening softening(const Ports& ports) const {
    return {loss().real("label_smoothing"),
            ports.bottom.size() > 2 ? ports.bottom[2].data : nullptr};
  }

  Divisor divisor(Recorder& recorder, const Labels& labels) const {
    return loss_divisor(recorder, loss(), "VALID", axis_, labels);
  }

  ClassAxis axis_{};
};

REGISTER_LAYER_CLASS(SoftmaxWithLoss);

#endif

}  // namespace caffe
