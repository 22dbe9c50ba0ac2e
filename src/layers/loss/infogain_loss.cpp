#include "layers/loss/classes.hpp"

namespace caffe {

// Writes each position's loss, or its gradient, whichever has somewhere to go.
struct Infogain {
  CAFFE_KERNEL;
  ClassAxis axis;
  const float *scores, *matrix;
  Labels labels;
  Divisor divisor;
  const float* loss_weight;
  float *losses, *gradient;

  template <class Team>
  CAFFE_INLINE void operator()(Index position, Team team) const {
    const Index label = labels[position];
    const float* const row = matrix + max(label, 0) * axis.classes;
    const SoftmaxOf softmax(scores, axis, position, team);
    float total = 0;
    for (Index c = team.rank; c < axis.classes; c += team.size) {
      total += losses ? -row[c] * logf(max(softmax[c], kLogFloor)) : row[c];
    }
    total = team.sum(total);
    if (losses && team.rank == 0) losses[position] = label < 0 ? 0 : total;
    for (Index c = team.rank; gradient && c < axis.classes; c += team.size) {
      const float scale = label < 0 ? 0 : *loss_weight / divisor.value();
      gradient[axis.offset(position, c)] = scale * (softmax[c] * total - row[c]);
    }
  }
};

#ifndef CAFFE_DEVICE_CODE

// The matrix is a third bottom, or comes from the file that `source` names.
class InfogainLossLayer : public Layer {
 public:
  LayerTraits traits() const override {
    return {.bottoms = {2, 3}, .tops = {1, 2}, .loss = true, .differentiable_bottoms = 1};
  }

  void reshape(const Blobs& bottom, const Blobs& top) override {
    axis_ = labelled_class_axis(bottom, params().message("infogain_loss_param").integer("axis"));
    const Index entries = bottom.size() > 2 ? bottom[2]->count() : std::ssize(spec().file_values);
    require(entries == axis_.classes * axis_.classes, axis_.classes,
            " classes need a square infogain matrix of ", axis_.classes * axis_.classes,
            " entries, from `source` or a third bottom, not ", entries);
    top[0]->reshape({});
    if (top.size() > 1) top[1]->reshape(bottom[0]->shape());
  }

  void forward(Recorder& recorder, const Ports& ports) const override {
    Infogain loss = infogain(recorder, ports);
    loss.losses = recorder.scratch(axis_.positions);
    recorder.map(axis_.positions, CheckLabels{loss.labels, check_labels(recorder, axis_)});
    map_positions(recorder, axis_, loss);
    recorder.sum(axis_.positions, Load{loss.losses}, StoreMean{loss.divisor, ports.top[0].data});
    if (ports.top.size() > 1)
      map_positions(recorder, axis_, Probabilities{axis_, loss.scores, ports.top[1].data});
  }

  void backward(Recorder& recorder, const Ports& ports) const override {
    if (!ports.bottom[0].wants_gradient) return;
    Infogain loss = infogain(recorder, ports);
    loss.gradient = ports.bottom[0].diff;
    map_positions(recorder, axis_, loss);
  }

 private:
  Infogain infogain(Recorder& recorder, const Ports& ports) const {
    const Params& loss = params().message("loss_param");
    const Labels labels = labels_of(ports.bottom[1], axis_, loss);
    const float* const matrix =
        ports.bottom.size() > 2 ? ports.bottom[2].data : recorder.constant(spec().file_values);
    return {axis_,
            ports.bottom[0].data,
            matrix,
            labels,
            loss_divisor(recorder, loss, "VALID", axis_, labels),
            ports.top[0].diff,
            nullptr,
            nullptr};
  }

  ClassAxis axis_{};
};

REGISTER_LAYER_CLASS(InfogainLoss);

#endif

}  // namespace caffe
