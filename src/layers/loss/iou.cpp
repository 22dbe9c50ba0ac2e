#include "caffe/channelwise.hpp"
#include "layers/loss/classes.hpp"
#include "layers/rows.hpp"

namespace caffe {

// Writes each position's predicted class and its true one, or -1 twice if its label is ignored. The
// first of equal scores wins.
struct PairClasses {
  CAFFE_KERNEL;
  ClassAxis axis;
  float threshold;
  const float* scores;
  Labels labels;
  FaultReporter fault;
  float* pairs;

  CAFFE_INLINE void operator()(Index position) const {
    const float* const own = scores + axis.offset(position, 0);
    float best = *own;
    Index predicted = axis.classes == 1 && best > threshold;
    for (Index c = 1; c < axis.classes; ++c) {
      const float score = own[c * axis.inner];
      predicted = score > best ? c : predicted, best = max(best, score);
    }
    const Index label = labels.checked(position, fault);
    pairs[2 * position] = float(label < 0 ? -1 : predicted);
    pairs[2 * position + 1] = float(label);
  }
};

// Whether a position is in a class's intersection, and in its union.
struct Overlaps {
  CAFFE_KERNEL;
  const float* pairs;
  Input classes;

  template <int L>
  CAFFE_INLINE Array<Pack<L>, 2> at(Index /*sum*/, Index position, Index, Index c) const {
    const auto is_class = [&](float value) {
      const Pack<L> miss = classes.load<L>(0, 0, c) - value;
      return where_negative(miss * miss - 0.5f, Pack<L>::all(1), Pack<L>{});
    };
    const Pack<L> predicted = is_class(pairs[2 * position]),
                  truth = is_class(pairs[2 * position + 1]);
    return {predicted * truth, predicted + truth - predicted * truth};
  }
};

struct StoreOverlaps {
  CAFFE_KERNEL;
  float *counts, *ratios;

  CAFFE_INLINE void operator()(Index, Index c, Array<float, 2> totals) const {
    counts[2 * c] = totals[0], counts[2 * c + 1] = totals[1];
    ratios[c] = totals[0] / max(totals[1], 1.f);
  }
};

// Over the classes that occur or are predicted.
struct MeanOverlap {
  CAFFE_KERNEL;
  Index classes;
  const float *counts, *ratios;
  float* mean;

  template <class Team>
  CAFFE_INLINE void operator()(Index, Team team) const {
    const float present =
        row_sum(team, classes, [&](Index c) { return min(counts[2 * c + 1], 1.f); });
    const float total = row_sum(team, classes, [&](Index c) { return ratios[c]; });
    if (team.rank == 0) *mean = total / max(present, 1.f);
  }
};

#ifndef CAFFE_DEVICE_CODE

// Intersection over union: the mean, and in a second top each class's. One channel of scores stands
// for class 1 of two.
class IoULayer : public Layer {
 public:
  LayerTraits traits() const override {
    return {.bottoms = {2, 2}, .tops = {1, 2}, .differentiable_bottoms = 0};
  }

  void reshape(const Blobs& bottom, const Blobs& top) override {
    axis_ = labelled_class_axis(bottom, own().integer("axis"));
    require(axis_.classes == 1 || !own().has("threshold"),
            "threshold is for one channel of scores, but there are ", axis_.classes);
    top[0]->reshape({});
    if (top.size() > 1) top[1]->reshape({axis_.classes});
  }

  void forward(Recorder& recorder, const Ports& ports) const override {
    const Index classes = axis_.classes;
    const ClassAxis labelled{axis_.positions, max(classes, 2), axis_.inner};
    float* const pairs = recorder.scratch(2 * axis_.positions);
    recorder.map(axis_.positions,
                 PairClasses{axis_, own().real("threshold"), ports.bottom[0].data,
                             labels_of(ports.bottom[1], labelled, own()),
                             check_labels(recorder, labelled), pairs},
                 1, 8 + classes);

    std::vector<float> numbers(classes);
    for (Index c = 0; c < classes; ++c) numbers[c] = float(c + (classes == 1));
    float* const counts = recorder.scratch(2 * classes);
    float* const ratios = ports.top.size() > 1 ? ports.top[1].data : recorder.scratch(classes);
    sum_channels(recorder, axis_.positions, {classes, 1}, 1,
                 Overlaps{pairs, per_channel(recorder.constant(numbers), classes)},
                 StoreOverlaps{counts, ratios});
    recorder.map(1, MeanOverlap{classes, counts, ratios, ports.top[0].data}, classes);
  }

 private:
  const Params& own() const { return params().message("iou_param"); }

  ClassAxis axis_{};
};

REGISTER_LAYER_CLASS(IoU);

#endif

}  // namespace caffe
