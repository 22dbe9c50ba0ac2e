#include "layers/loss/classes.hpp"

namespace caffe {

// A tie or a NaN counts against the true class.
struct MarkCorrect {
  CAFFE_KERNEL;
  ClassAxis axis;
  Index top_k;
  const float* scores;
  Labels labels;
  FaultReporter fault;
  float* correct;

  template <class Team>
  CAFFE_INLINE void operator()(Index position, Team team) const {
    const Index label = labels.checked(position, fault);
    const float own = scores[axis.offset(position, max(label, 0))];
    float rivals = 0;
    for (Index c = team.rank; c < axis.classes; c += team.size) {
      rivals += c != label && !(scores[axis.offset(position, c)] < own);
    }
    rivals = team.sum(rivals);
    if (team.rank == 0) correct[position] = label >= 0 && rivals < float(top_k);
  }
};

struct AccuracyOfClass {
  CAFFE_KERNEL;
  Index positions;
  Labels labels;
  const float* correct;
  float* accuracies;

  template <class Team>
  CAFFE_INLINE void operator()(Index c, Team team) const {
    float members = 0, hits = 0;
    for (Index position = team.rank; position < positions; position += team.size) {
      if (labels[position] == c) ++members, hits += correct[position];
    }
    const float accuracy = team.sum(hits) / max(team.sum(members), 1.f);
    if (team.rank == 0) accuracies[c] = accuracy;
  }
};

#ifndef CAFFE_DEVICE_CODE

class AccuracyLayer : public Layer {
 public:
  LayerTraits traits() const override {
    return {.bottoms = {2, 2}, .tops = {1, 2}, .differentiable_bottoms = 0};
  }

  void reshape(const Blobs& bottom, const Blobs& top) override {
    axis_ = labelled_class_axis(bottom, own().integer("axis"));
    require(own().integer("top_k") <= axis_.classes, "top_k is ", own().integer("top_k"),
            ", but there are only ", axis_.classes, " classes");
    top[0]->reshape({});
    if (top.size() > 1) top[1]->reshape({axis_.classes});
  }

  void forward(Recorder& recorder, const Ports& ports) const override {
    const Index positions = axis_.positions;
    const Labels labels = labels_of(ports.bottom[1], axis_, own());
    float* const correct = recorder.scratch(positions);
    recorder.map(positions,
                 MarkCorrect{axis_, own().integer("top_k"), ports.bottom[0].data, labels,
                             check_labels(recorder, axis_), correct},
                 axis_.classes);
    recorder.sum(positions, Load{correct},
                 StoreMean{count_labels(recorder, axis_, labels), ports.top[0].data});
    if (ports.top.size() == 1) return;
    recorder.map(axis_.classes, AccuracyOfClass{positions, labels, correct, ports.top[1].data},
                 positions);
  }

 private:
  const Params& own() const { return params().message("accuracy_param"); }

  ClassAxis axis_{};
};

REGISTER_LAYER_CLASS(Accuracy);

#endif

}  // namespace caffe
