// Class scores and labels, as the softmax and accuracy layers read them.
#pragma once

#include "caffe/layer.hpp"

namespace caffe {

// A position is one place outside the class axis, such as an item or one of its pixels.
struct ClassAxis {
  Index positions, classes, inner;

  CAFFE_INLINE Index offset(Index position, Index c) const {
    const Index outer = quotient(position, inner);
    return (outer * (classes - 1) + c) * inner + position;
  }
};

// The softmax over the classes of one position.
struct SoftmaxOf {
  const float* first;
  Index stride;
  float largest, scale;

  template <class Team>
  CAFFE_INLINE SoftmaxOf(const float* scores, ClassAxis axis, Index position, Team team)
      : first(scores + axis.offset(position, 0)), stride(axis.inner), largest(*first) {
    for (Index c = team.rank; c < axis.classes; c += team.size) {
      largest = max(largest, first[c * stride]);
    }
    largest = team.max(largest);
    float total = 0;
    for (Index c = team.rank; c < axis.classes; c += team.size) {
      total += expf(first[c * stride] - largest);
    }
    scale = 1 / team.sum(total);
  }

  CAFFE_INLINE float operator[](Index c) const { return expf(first[c * stride] - largest) * scale; }
};

struct Probabilities {
  CAFFE_KERNEL;
  ClassAxis axis;
  const float* scores;
  float* probabilities;

  template <class Team>
  CAFFE_INLINE void operator()(Index position, Team team) const {
    const SoftmaxOf softmax(scores, axis, position, team);
    for (Index c = team.rank; c < axis.classes; c += team.size) {
      probabilities[axis.offset(position, c)] = softmax[c];
    }
  }
};

struct Labels {
  CAFFE_KERNEL;
  const float* values;
  Index classes;
  bool has_ignored;
  float ignored;

  CAFFE_INLINE bool is_ignored(Index position) const {
    return has_ignored && values[position] == ignored;
  }

  // The class of a position, or -1 if its label is ignored or is no class.
  CAFFE_INLINE Index operator[](Index position) const {
    const float label = values[position];
    const bool is_class = label >= 0 && label < float(classes) && label == floorf(label);
    return is_class && !is_ignored(position) ? Index(label) : -1;
  }

  CAFFE_INLINE Index checked(Index position, FaultReporter fault) const {
    const Index label = (*this)[position];
    if (label < 0 && !is_ignored(position)) fault.report(values[position]);
    return label;
  }

  // As a term of a sum, counts the labels that are not ignored.
  CAFFE_INLINE float operator()(Index position) const { return !is_ignored(position); }
};

struct CheckLabels {
  CAFFE_KERNEL;
  Labels labels;
  FaultReporter fault;
  CAFFE_INLINE void operator()(Index position) const { labels.checked(position, fault); }
};

// Caffe takes the logarithm of no smaller probability, except in SoftmaxWithLoss.
inline constexpr float kLogFloor = 1e-20f;

// What a total over positions is divided by: a count made on the device, or else a constant.
struct Divisor {
  const float* counted;
  float constant;
  CAFFE_INLINE float value() const {
    return counted && *counted > 0 ? *counted : max(constant, 1.f);
  }
};

struct StoreMean {
  CAFFE_KERNEL;
  Divisor divisor;
  float* to;
  CAFFE_INLINE void operator()(Index, float total) const { *to = total / divisor.value(); }
};

#ifndef CAFFE_DEVICE_CODE

inline ClassAxis class_axis(const Shape& scores, Index index) {
  const int axis = scores.axis(index);
  require(scores[axis] > 0, "the scores, of shape ", scores, ", have no classes");
  return {scores.count(0, axis) * scores.count(axis + 1), scores[axis], scores.count(axis + 1)};
}

inline ClassAxis labelled_class_axis(const Blobs& bottom, Index index) {
  const ClassAxis axis = class_axis(bottom[0]->shape(), index);
  require(bottom[1]->count() == axis.positions, "scores of shape ", bottom[0]->shape(), " need ",
          axis.positions, " labels, but the labels have shape ", bottom[1]->shape());
  return axis;
}

// Gives each position a team that takes its softmax.
template <class F>
void map_positions(Recorder& recorder, ClassAxis axis, const F& functor) {
  recorder.map(axis.positions, functor, axis.classes, 16 * axis.classes);
}

// `params` is the message with the layer's ignore_label.
inline Labels labels_of(const Port& port, ClassAxis axis, const Params& params) {
  return {port.data, axis.classes, params.has("ignore_label"),
          float(params.integer("ignore_label"))};
}

inline FaultReporter check_labels(Recorder& recorder, ClassAxis axis) {
  return recorder.check([classes = axis.classes](float label) {
    return text("label ", label, " is out of range: there are ", classes,
                " classes, so labels must be whole numbers from 0 to ", classes - 1);
  });
}

inline Divisor count_labels(Recorder& recorder, ClassAxis axis, const Labels& labels) {
  if (!labels.has_ignored) return {nullptr, float(axis.positions)};
  float* const count = recorder.scratch(1);
  recorder.sum(axis.positions, labels, StoreScaled{count});
  recorder.average_over_workers(count);
  return {count, 0};
}

// `loss` is a LossParameter.
inline Divisor loss_divisor(Recorder& recorder, const Params& loss, std::string mode,
                            ClassAxis axis, const Labels& labels) {
  if (loss.has("normalize")) mode = loss.flag("normalize") ? "VALID" : "BATCH_SIZE";
  if (loss.has("normalization")) mode = loss.string("normalization");
  if (mode == "VALID") return count_labels(recorder, axis, labels);
  const Index items = axis.positions / max(axis.inner, 1);
  return {nullptr, float(mode == "FULL" ? axis.positions : mode == "BATCH_SIZE" ? items : 1)};
}

// A loss of class scores and labels, with one scalar top.
class LabelledLossLayer : public Layer {
 public:
  LayerTraits traits() const override {
    return {.bottoms = {2, 2}, .loss = true, .differentiable_bottoms = 1};
  }

  void reshape(const Blobs& bottom, const Blobs& top) override {
    const Shape& scores = bottom[0]->shape();
    axis_ = {scores.size_or_one(0), scores.count(1), 1};
    require(bottom[1]->count() == axis_.positions, "scores of shape ", scores, " need ",
            axis_.positions, " labels, but the labels have shape ", bottom[1]->shape());
    top[0]->reshape({});
  }

 protected:
  Labels labels(const Ports& ports) const {
    return {ports.bottom[1].data, axis_.classes, false, 0};
  }
  float per_item() const { return 1 / float(max(axis_.positions, 1)); }

  ClassAxis axis_{};
};

#endif

}  // namespace caffe
