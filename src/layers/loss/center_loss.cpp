#include "layers/loss/classes.hpp"

namespace caffe {

struct CentreOffsets {
  CAFFE_KERNEL;
  Index length;
  Labels labels;
  const float *features, *centres;

  CAFFE_INLINE float at(Index item, Index k) const {
    const Index label = labels[item];
    return label < 0 ? 0 : features[item * length + k] - centres[label * length + k];
  }

  // As a term of a sum.
  CAFFE_INLINE float operator()(Index i) const {
    const float offset = at(quotient(i, length), modulo(i, length));
    return offset * offset;
  }
};

struct CentreLossGradient {
  CAFFE_KERNEL;
  CentreOffsets offsets;
  const float* loss_weight;
  float scale;
  float* to;

  CAFFE_INLINE void operator()(Index, Index item, Index k) const {
    to[item * offsets.length + k] = offsets.at(item, k) * (*loss_weight * scale);
  }
};

// The first item of each class serves them all, so that they add up in a fixed order.
struct PullCentres {
  CAFFE_KERNEL;
  Index items;
  CentreOffsets offsets;
  float* to;

  template <class Team>
  CAFFE_INLINE void operator()(Index item, Team team) const {
    const Index label = offsets.labels[item];
    if (label < 0) return;
    float members = 0;
    for (Index other = 0; other < items; ++other) {
      if (offsets.labels[other] != label) continue;
      if (other < item) return;
      ++members;
    }
    for (Index other = item; other < items; ++other) {
      if (offsets.labels[other] != label) continue;
      for (Index k = team.rank; k < offsets.length; k += team.size)
        to[label * offsets.length + k] -= offsets.at(other, k) / (1 + members);
    }
  }
};

}  // namespace caffe

#ifndef CAFFE_DEVICE_CODE

#include "caffe/filler.hpp"

namespace caffe {

// The centres' diff is the update of Wen et al., and not the gradient of the loss.
class CenterLossLayer : public Layer {
 public:
  LayerTraits traits() const override {
    return {.bottoms = {2, 2}, .loss = true, .differentiable_bottoms = 1};
  }

  void setup(const Blobs& bottom, const Blobs&) override {
    const Shape& features = bottom[0]->shape();
    require(own().integer("num_output") > 0, "num_output is missing or zero");
    const Shape centres{own().integer("num_output"), features.count(axis_of(features))};
    fill_or(add_blob(centres), own(), "center_filler", 0, draw_random());
  }

  void reshape(const Blobs& bottom, const Blobs& top) override {
    const Shape &features = bottom[0]->shape(), &centres = blobs()[0]->shape();
    const int axis = axis_of(features);
    require(features.count(axis) == centres[1], "a bottom of shape ", features,
            " does not fit centres of shape ", centres);
    axis_ = {features.count(0, axis), centres[0], 1};
    require(bottom[1]->count() == axis_.positions, "features of shape ", features, " need ",
            axis_.positions, " labels, but the labels have shape ", bottom[1]->shape());
    top[0]->reshape({});
  }

  void forward(Recorder& recorder, const Ports& ports) const override {
    recorder.map(axis_.positions,
                 CheckLabels{offsets(ports).labels, check_labels(recorder, axis_)});
    recorder.sum(ports.bottom[0].count(), offsets(ports),
                 StoreScaled{ports.top[0].data, per_item() / 2});
  }

  void backward(Recorder& recorder, const Ports& ports) const override {
    const Port &features = ports.bottom[0], &centres = ports.param[0];
    const Index items = axis_.positions, length = centres.shape[1];
    if (centres.wants_gradient) {
      recorder.map(
          items,
          PullCentres{items, offsets(ports), recorder.started(centres.diff, centres.count())},
          length, length + 4 * items);
    }
    if (!features.wants_gradient) return;
    recorder.map(Extent{1, items, length},
                 CentreLossGradient{offsets(ports), ports.top[0].diff, per_item(), features.diff});
  }

 private:
  const Params& own() const { return params().message("center_loss_param"); }
  int axis_of(const Shape& features) const { return features.axis(own().integer("axis")); }
  float per_item() const { return 1 / float(max(axis_.positions, 1)); }

  CentreOffsets offsets(const Ports& ports) const {
    return {ports.param[0].shape[1],
            {ports.bottom[1].data, axis_.classes, false, 0},
            ports.bottom[0].data,
            ports.param[0].data};
  }

  ClassAxis axis_{};
};

REGISTER_LAYER_CLASS(CenterLoss);

}  // namespace caffe

#endif
