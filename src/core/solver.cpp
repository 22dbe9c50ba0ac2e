#include "caffe/layer.hpp"

namespace caffe {

// What the steps of one iteration share.
struct Clock {
  int iteration;  // within the run
  float rate, gradient_scale;
};

// The host sends a run's rates at once, so that the device need not wait for it in between.
struct StartIteration {
  CAFFE_KERNEL;
  float* schedule;  // the next iteration, then the rate of each
  float gradient_scale;
  Clock* clock;
  float* losses;

  CAFFE_INLINE void operator()(Index) const {
    const int iteration = int(schedule[0]++);
    *clock = {iteration, schedule[1 + iteration], gradient_scale};
    losses[iteration] = 0;
  }
};

struct AddLoss {
  CAFFE_KERNEL;
  const Clock* clock;
  float* losses;
  float weight;
  CAFFE_INLINE void operator()(Index, float total) const {
    losses[clock->iteration] += weight * total;
  }
};

struct Square {
  CAFFE_KERNEL;
  const float* values;
  CAFFE_INLINE float operator()(Index i) const { return values[i] * values[i]; }
};

struct Clip {
  CAFFE_KERNEL;
  float threshold;
  Clock* clock;
  CAFFE_INLINE void operator()(Index, float squares) const {
    if (sqrtf(squares) > threshold) clock->gradient_scale *= threshold / sqrtf(squares);
  }
};

struct Decay {
  float l1, l2;

  template <int L>
  CAFFE_INLINE Pack<L> of(Pack<L> weights) const {
    if (l1 == 0) return weights * l2;
    const Pack<L> zero{}, size = Pack<L>::all(l1);
    return where_negative(zero - weights, size, zero) - where_negative(weights + 0.f, size, zero);
  }
};

// Leaves the step that it subtracted in the diff, as Caffe does. Sees a blob as rows of channels.
struct MomentumUpdate {
  CAFFE_KERNEL;
  const Clock* clock;
  const UInt64* fault;
  float lr_mult, momentum;
  Decay decay;
  Tensor<float> weights, diff, history;

  template <int L>
  CAFFE_INLINE void at(Index row, Index, Index, Index i) const {
    const Pack<L> old = weights.load<L>(row, 0, i);
    const Pack<L> gradient = diff.load<L>(row, 0, i) * clock->gradient_scale + decay.of(old);
    const Pack<L> step = history.load<L>(row, 0, i) * momentum + gradient * (clock->rate * lr_mult);
    if (*fault) return;  // learn nothing from bad data
    history.store(row, 0, i, step);
    diff.store(row, 0, i, step);
    weights.store(row, 0, i, old - step);
  }
};

}  // namespace caffe

#ifndef CAFFE_DEVICE_CODE

#include <algorithm>

#include "core/solver.hpp"

namespace caffe {
namespace {

// Rows are the units that CPU threads share out, so they should be neither tiny nor few.
Index row_length(const Shape& shape) {
  return greater(shape.count(1) >= 256 ? shape.count(1) : shape.count(), 1);
}

}  // namespace

Solver::Solver(std::shared_ptr<Net> net, Params params)
    : net_(std::move(net)),
      params_(std::move(params)),
      schedule_(make_buffer(1 + kMostIterationsPerRun)),
      losses_(make_buffer(kMostIterationsPerRun)) {
  for (const Learnable& learnable : net_->learnables()) {
    history_.push_back(std::make_shared<Blob>(learnable.blob->shape()));
  }
}

Routine Solver::routine() {
  return {text("iteration of ", this), true, true, params_.integer("iter_size"),
          [this](const Plan& plan, Recorder& recorder) { record_iteration(plan, recorder); }};
}

std::vector<float> Solver::run(std::span<const float> rates) {
  const Index count = std::ssize(rates);
  require(count <= kMostIterationsPerRun, "too many iterations for one run");
  float* const schedule = schedule_->overwrite();
  schedule[0] = 0;
  std::ranges::copy(rates, schedule + 1);
  net_->executor().run(routine(), count);
  iteration += count;
  return {losses_->read(), losses_->read() + count};
}

std::vector<WaveTime> Solver::profile() {
  std::fill_n(schedule_->overwrite(), 1 + kMostIterationsPerRun, 0.f);
  return net_->executor().profile(routine());
}

void Solver::record_iteration(const Plan& plan, Recorder& recorder) const {
  const Index passes = params_.integer("iter_size");
  Clock* const clock = recorder.scratch<Clock>(1);
  float* const losses = recorder.use(losses_);
  recorder.begin("solver");
  recorder.map(1, StartIteration{recorder.use(schedule_), 1.f / float(passes), clock, losses});

  recorder.start_fresh_gradients();
  for (Index pass = 0; pass < passes; ++pass) {
    plan.record_forward(recorder);
    recorder.begin("solver");
    for (const Value& value : plan.graph().values) {
      if (value.loss_weight == 0) continue;
      recorder.sum(value.shape.count(), Load{recorder.use(value.data)},
                   AddLoss{clock, losses, value.loss_weight / float(passes)});
    }
    plan.record_backward(recorder);
  }

  recorder.begin("update");
  for (const Learnable& learnable : net_->learnables()) {
    float* const diff = recorder.use(learnable.blob->diff());
    // A parameter that no layer gave a gradient to still decays.
    if (recorder.accumulator(diff).overwrite) recorder.fill(learnable.blob->count(), diff, 0);
  }
  if (params_.real("clip_gradients") >= 0) record_clipping(recorder, clock);
  record_update(recorder, clock);
}

void Solver::record_clipping(Recorder& recorder, Clock* clock) const {
  const Index count = std::ssize(net_->learnables());
  float* const squares = recorder.scratch(count);
  for (Index i = 0; i < count; ++i) {
    const Blob& blob = *net_->learnables()[i].blob;
    recorder.sum(blob.count(), Square{recorder.use(blob.diff())}, StoreScaled{squares + i});
  }
  recorder.sum(count, Load{squares}, Clip{params_.real("clip_gradients"), clock});
}

void Solver::record_update(Recorder& recorder, const Clock* clock) const {
  const bool l1 = params_.string("regularization_type") == "L1";
  const UInt64* const fault = recorder.use<UInt64>(net_->faults().word());
  for (size_t i = 0; i < history_.size(); ++i) {
    const auto& [blob, lr_mult, decay_mult] = net_->learnables()[i];
    if (lr_mult == 0) {
      recorder.fill(blob->count(), recorder.use(blob->diff()), 0);
      continue;
    }
    const float decay = params_.real("weight_decay") * decay_mult;
    const Index length = row_length(blob->shape());
    const auto rows = [&](const BufferPtr& buffer) {
      return Tensor<float>{recorder.use(buffer), length, length, 1, length};
    };
    recorder.map_channels({blob->count() / length, 1, 1, length}, rows(blob->data()),
                          MomentumUpdate{clock, fault, lr_mult, params_.real("momentum"),
                                         Decay{l1 ? decay : 0, l1 ? 0 : decay}, rows(blob->data()),
                                         rows(blob->diff()), rows(history_[i]->data())});
  }
}

}  // namespace caffe

#endif
