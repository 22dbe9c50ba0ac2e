#include "layers/sequence/batch.hpp"

namespace caffe {

struct MeanOfSteps {
  CAFFE_KERNEL;
  SequenceBatch batch;
  SequenceLengths lengths;
  Input from;
  Tensor<float> to;

  template <int L>
  CAFFE_INLINE void at(Index item, Index, Index, Index c) const {
    const Index length = lengths[item];
    Pack<L> total{};
    CAFFE_UNROLL_ON_GPU(8)
    for (Index step = 0; step < length; ++step)
      total = total + from.load<L>(batch.row(item, step), 0, c);
    to.store(item, 0, c, total / float(max(length, 1)));
  }
};

struct MeanOfStepsGradient {
  CAFFE_KERNEL;
  SequenceBatch batch;
  SequenceLengths lengths;
  Input from;
  Tensor<float> to;

  template <int L>
  CAFFE_INLINE void at(Index item, Index step, Index, Index c) const {
    const Index length = lengths[item];
    to.store(batch.row(item, step), 0, c,
             step < length ? from.load<L>(item, 0, c) * (1 / float(length)) : Pack<L>{});
  }
};

#ifndef CAFFE_DEVICE_CODE

// The mean over each sequence's own steps, whose numbers are in an optional second bottom.
class SequenceMeanLayer : public Layer {
 public:
  LayerTraits traits() const override { return {.bottoms = {1, 2}, .differentiable_bottoms = 1}; }

  void reshape(const Blobs& bottom, const Blobs& top) override {
    batch_ = sequences_in(bottom[0]->shape(),
                          params().message("sequence_mean_param").flag("time_first"));
    if (bottom.size() > 1) require_lengths(bottom[1]->shape(), batch_);
    top[0]->reshape({batch_.items, batch_.channels});
  }

  void forward(Recorder& recorder, const Ports& ports) const override {
    check_lengths(recorder, batch_.items, lengths(ports));
    const Tensor<float> to = ports.top[0].write_data().tensor;
    recorder.map_channels({batch_.items, 1, 1, batch_.channels}, to,
                          MeanOfSteps{batch_, lengths(ports), ports.bottom[0].read_data(row()), to},
                          batch_.steps);
  }

  void backward(Recorder& recorder, const Ports& ports) const override {
    if (!ports.bottom[0].wants_gradient) return;
    const Tensor<float> to = ports.bottom[0].write_diff(row()).tensor;
    recorder.map_channels(
        {batch_.items, batch_.steps, 1, batch_.channels}, to,
        MeanOfStepsGradient{batch_, lengths(ports), ports.top[0].read_diff(), to});
  }

 private:
  Port::Geometry row() const { return {batch_.channels, 1}; }
  SequenceLengths lengths(const Ports& ports) const {
    return {ports.bottom.size() > 1 ? ports.bottom[1].data : nullptr, batch_.steps};
  }

  SequenceBatch batch_{};
};

REGISTER_LAYER_CLASS(SequenceMean);

#endif

}  // namespace caffe
