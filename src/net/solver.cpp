#include "caffe/layer.hpp"

namespace caffe {

// What the schedule sets for one iteration.
struct Rates {
  float step;         // with Adam's correction for its zero start
  float decay;        // for decay that bypasses the rule
  float delta_scale;  // of the rule's delta
  float averaging;    // the share that the new weights get in their average
};

// What the steps of one iteration share.
struct Clock {
  int iteration;  // within the run
  Rates rates;
  float gradient_scale;
};

// The host sends a run's rates at once, so that the device need not wait for it in between.
struct StartIteration {
  CAFFE_KERNEL;
  float* schedule;  // the next iteration, their number, then the Rates of each
  float gradient_scale;
  Clock* clock;
  float* results;  // how many iterations have updated the weights, then the loss of each

  CAFFE_INLINE void operator()(Index) const {
    const int iteration = int(schedule[0]);
    schedule[0] = float(iteration + 1 < int(schedule[1]) ? iteration + 1 : 0);
    const float* const own = schedule + 2 + 4 * iteration;
    *clock = {iteration, {own[0], own[1], own[2], own[3]}, gradient_scale};
    results[1 + iteration] = 0;
    if (iteration == 0) results[0] = 0;
  }
};

struct CountUpdate {
  CAFFE_KERNEL;
  const UInt64* fault;
  float* results;
  CAFFE_INLINE void operator()(Index) const { results[0] += *fault ? 0 : 1; }
};

struct AddLoss {
  CAFFE_KERNEL;
  const Clock* clock;
  float* results;
  float weight;
  FaultReporter fault;

  CAFFE_INLINE void operator()(Index, float total) const {
    const float loss = results[1 + clock->iteration] += weight * total;
    if (loss * 0 != 0 && !*fault.word) fault.report(loss);
  }
};

// What a worker tells the others of its iteration. They all learn from it, or none does.
struct Outcome {
  static constexpr int kFailedElsewhere = FaultReporter::kDiverged + 1;
  float loss, failures;
};

struct TellOutcome {
  CAFFE_KERNEL;
  const Clock* clock;
  const UInt64* fault;
  const float* results;
  Outcome* outcome;
  CAFFE_INLINE void operator()(Index) const {
    *outcome = {results[1 + clock->iteration], *fault ? 1.f : 0.f};
  }
};

struct HearOutcomes {
  CAFFE_KERNEL;
  const Clock* clock;
  const Outcome* sum;
  float workers;
  float* results;
  FaultReporter fault;

  CAFFE_INLINE void operator()(Index) const {
    results[1 + clock->iteration] = sum->loss / workers;
    if (sum->failures > 0 && !*fault.word) fault.report(0);
  }
};

struct Square {
  CAFFE_KERNEL;
  const float* values;
  CAFFE_INLINE float operator()(Index i) const { return values[i] * values[i]; }
};

struct ClipGradients {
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

struct Rule {
  enum Kind { kSgd, kNesterov, kAdaGrad, kRmsProp, kAdaDelta, kAdam, kAdamW };
  Kind kind;
  float momentum, second_decay, delta;  // second_decay is momentum2 or rms_decay

  CAFFE_INLINE bool keeps_two() const { return kind >= kAdaDelta; }

  // Updates the history, and returns the step to subtract.
  template <int L>
  CAFFE_INLINE Pack<L> step(Pack<L> gradient, float rate, float delta_scale, Pack<L>& first,
                            Pack<L>& second) const {
    const auto decayed = [](Pack<L> mean, Pack<L> value, float keep) {
      return mean * keep + value * (1 - keep);
    };
    const Pack<L> square = gradient * gradient, old = first;
    switch (kind) {
      case kSgd:
        return first = old * momentum + gradient * rate;
      case kNesterov:
        first = old * momentum + gradient * rate;
        return first * (1 + momentum) - old * momentum;
      case kAdaGrad:
      case kRmsProp:
        first = kind == kAdaGrad ? old + square : decayed(old, square, second_decay);
        return gradient / (square_root(first) + delta) * rate;
      case kAdaDelta:
        first = decayed(old, square, momentum);
        gradient = gradient * square_root((second + delta) / (first + delta));
        second = decayed(second, gradient * gradient, momentum);
        return gradient * rate;
      default:
        first = decayed(old, gradient, momentum);
        second = decayed(second, square, second_decay);
        return first / (square_root(second) + delta * delta_scale) * rate;
    }
  }
};

// Leaves the step that it subtracted in the diff, as Caffe does. Sees a blob as rows of channels.
struct Update {
  CAFFE_KERNEL;
  const Clock* clock;
  const UInt64* fault;
  Rule rule;
  float lr_mult;
  Decay decay;
  Tensor<float> weights, diff, first, second;

  template <int L>
  CAFFE_INLINE void at(Index row, Index, Index, Index i) const {
    const Pack<L> old = weights.load<L>(row, 0, i);
    const Rates rates = clock->rates;
    const bool decouples = rule.kind == Rule::kAdamW;
    const Pack<L> gradient =
        diff.load<L>(row, 0, i) * clock->gradient_scale + (decouples ? Pack<L>{} : decay.of(old));
    Pack<L> a = first.load<L>(row, 0, i),
            b = rule.keeps_two() ? second.load<L>(row, 0, i) : Pack<L>{};
    Pack<L> step = rule.step(gradient, rates.step * lr_mult, rates.delta_scale, a, b);
    if (decouples) step = step + decay.of(old) * (rates.decay * lr_mult);
    if (*fault) return;  // learn nothing from bad data
    first.store(row, 0, i, a);
    if (rule.keeps_two()) second.store(row, 0, i, b);
    diff.store(row, 0, i, step);
    weights.store(row, 0, i, old - step);
  }
};

struct AverageWeights {
  CAFFE_KERNEL;
  const Clock* clock;
  const UInt64* fault;
  Input weights;
  Tensor<float> average;

  template <int L>
  CAFFE_INLINE void at(Index row, Index, Index, Index i) const {
    const Pack<L> now = weights.load<L>(row, 0, i), old = average.load<L>(row, 0, i);
    if (!*fault) average.store(row, 0, i, now + (old - now) * (1 - clock->rates.averaging));
  }
};

}  // namespace caffe

#ifndef CAFFE_DEVICE_CODE

#include <algorithm>
#include <utility>

#include "net/solver.hpp"

namespace caffe {
namespace {

static_assert(sizeof(Rates) == Solver::kRates * sizeof(float));
constexpr Index kOutcomeFloats = sizeof(Outcome) / sizeof(float);

// Rows are the units that CPU threads share out, so they should be neither tiny nor few.
Index row_length(const Shape& shape) {
  return max(shape.count(1) >= 256 ? shape.count(1) : shape.count(), 1);
}

Tensor<float> rows_of(const Blob& blob, float* values) {
  const Index length = row_length(blob.shape());
  return {values, length, length, 1, length};
}

template <class F>
void map_rows(Recorder& recorder, const Blob& blob, const Tensor<float>& rows, const F& functor) {
  recorder.map_channels({blob.count() / rows.channels, 1, 1, rows.channels}, rows, functor);
}

float* gradient_of(Recorder& recorder, const Learnable& learnable) {
  return recorder.use_variable(learnable.diff, learnable.blob->count());
}

Rule rule_of(const Params& params) {
  constexpr std::string_view kTypes[] = {"SGD",      "Nesterov", "AdaGrad", "RMSProp",
                                         "AdaDelta", "Adam",     "AdamW"};
  const auto kind = Rule::Kind(std::ranges::find(kTypes, params.string("type")) - kTypes);
  return {kind, params.real("momentum"),
          params.real(kind == Rule::kRmsProp ? "rms_decay" : "momentum2"), params.real("delta")};
}

}  // namespace

Solver::Solver(std::shared_ptr<Net> net, Params params)
    : net_(std::move(net)),
      params_(std::move(params)),
      name_(text("iteration of ", this)),
      schedule_(make_buffer(2 + kRates * kMostIterationsPerRun)),
      results_(make_buffer(1 + kMostIterationsPerRun)) {
  for (int block = 0; block <= rule_of(params_).keeps_two(); ++block) {
    for (const Learnable& learnable : net_->learnables()) {
      history_.push_back(std::make_shared<Blob>(learnable.blob->shape()));
    }
  }
  if (params_.real("ema_decay") == 0) return;
  for (const Learnable& learnable : net_->learnables()) {
    averages_.push_back(std::make_shared<Blob>(learnable.blob->shape()));
  }
}

void Solver::join(std::shared_ptr<const Workers> workers, const std::vector<int>& statistics) {
  net_->runtime().set_workers(workers);
  exchange_.emplace(std::move(workers), net_->learnables(), statistics, kOutcomeFloats);
}

Index Solver::read_ahead() {
  net_->reshape();
  const Index passes = params_.integer("iter_size");
  Index ready = kMostIterationsPerRun;
  for (const LayerPtr& layer : net_->layers()) ready = min(ready, layer->prepare(passes) / passes);
  return ready;
}

void Solver::exchange() {
  const auto record = [this](const Graph&, Recorder& recorder) {
    exchange_.value().record(recorder,
                             [&](float* outcome) { recorder.fill(kOutcomeFloats, outcome, 0); });
  };
  net_->runtime().run({.name = "exchange of " + name_, .record = record});
}

Routine Solver::routine() {
  net_->reshape();
  return {.name = name_,
          .record = [this](const Graph& graph,
                           Recorder& recorder) { record_iteration(graph, recorder); },
          .forward = true,
          .backward = true,
          .passes = params_.integer("iter_size"),
          .is_whole = true};
}

void Solver::schedule(std::span<const float> rates) {
  require(std::ssize(rates) <= kRates * kMostIterationsPerRun, "too many iterations for one run");
  if (std::ranges::equal(std::exchange(finished_rates_, {}), rates)) return;
  float* const schedule = schedule_->overwrite();
  schedule[0] = 0;
  schedule[1] = float(rates.size() / kRates);
  std::ranges::copy(rates, schedule + 2);
}

std::vector<float> Solver::run(std::span<const float> rates) {
  schedule(rates);
  Index launched = 0;
  std::exception_ptr failure;
  try {
    net_->runtime().launch(routine(), std::ssize(rates) / kRates, launched);
  } catch (...) {
    failure = std::current_exception();
  }
  // After a fault the device goes on, but updates nothing.
  const Index updated = launched ? Index(*results_->read()) : 0;
  iteration += updated;
  if (updated < launched) {
    net_->rewind((launched - updated) * params_.integer("iter_size"));
    UInt64& fault = *net_->runtime().faults().word()->write<UInt64>();
    if (fault >> 32 == Outcome::kFailedElsewhere) fault = 0;
    net_->runtime().faults().raise_if_reported();
  }
  if (failure) std::rethrow_exception(failure);
  finished_rates_.assign(rates.begin(), rates.end());
  return {results_->read() + 1, results_->read() + 1 + updated};
}

void Solver::apply_update(std::span<const float> rates) {
  schedule(rates);
  const auto record = [this](const Graph&, Recorder& recorder) {
    record_update(recorder, record_start(recorder));
  };
  net_->runtime().run({.name = "update of " + name_, .record = record});
  ++iteration;
}

std::vector<StageTime> Solver::profile() {
  schedule(std::vector<float>(kRates * kMostIterationsPerRun));
  return net_->runtime().profile(routine());
}

Clock* Solver::record_start(Recorder& recorder) const {
  Clock* const clock = recorder.scratch<Clock>(1);
  recorder.begin("solver");
  recorder.map(1, StartIteration{recorder.use(schedule_), 1.f / float(params_.integer("iter_size")),
                                 clock, recorder.use(results_)});
  return clock;
}

void Solver::record_iteration(const Graph& graph, Recorder& recorder) const {
  const Index passes = params_.integer("iter_size");
  Clock* const clock = record_start(recorder);
  UInt64* const fault = recorder.use<UInt64>(net_->runtime().faults().word());
  recorder.start_fresh_gradients();
  for (Index pass = 0; pass < passes; ++pass) {
    graph.record_forward(recorder);
    recorder.begin("solver");
    for (const Value& value : graph.values) {
      if (value.loss_weight == 0) continue;
      recorder.sum(value.shape.count(), Load{recorder.use(value.data)},
                   AddLoss{clock,
                           recorder.use(results_),
                           value.loss_weight / float(passes),
                           {fault, FaultReporter::kDiverged}});
    }
    graph.record_backward(recorder);
  }
  if (exchange_) record_exchange(recorder, clock);
  record_update(recorder, clock);
  recorder.map(1, CountUpdate{fault, recorder.use(results_)});
}

void Solver::record_exchange(Recorder& recorder, Clock* clock) const {
  UInt64* const fault = recorder.use<UInt64>(net_->runtime().faults().word());
  float* const results = recorder.use(results_);
  const float* const sums = exchange_->record(recorder, [&](float* own) {
    recorder.map(1, TellOutcome{clock, fault, results, reinterpret_cast<Outcome*>(own)});
  });
  recorder.map(1, HearOutcomes{clock,
                               reinterpret_cast<const Outcome*>(sums),
                               float(exchange_->workers()),
                               results,
                               {fault, Outcome::kFailedElsewhere}});
}

void Solver::record_clipping(Recorder& recorder, Clock* clock) const {
  const Index count = std::ssize(net_->learnables());
  float* const squares = recorder.scratch(count);
  for (Index i = 0; i < count; ++i) {
    const Learnable& learnable = net_->learnables()[i];
    recorder.sum(learnable.blob->count(), Square{gradient_of(recorder, learnable)},
                 StoreScaled{squares + i});
  }
  recorder.sum(count, Load{squares}, ClipGradients{params_.real("clip_gradients"), clock});
}

void Solver::record_update(Recorder& recorder, Clock* clock) const {
  recorder.begin("update");
  // A parameter that no layer gave a gradient to still decays.
  for (const Learnable& learnable : net_->learnables()) {
    recorder.started(gradient_of(recorder, learnable), learnable.blob->count());
  }
  if (params_.real("clip_gradients") >= 0) record_clipping(recorder, clock);

  const Rule rule = rule_of(params_);
  const bool l1 = params_.string("regularization_type") == "L1";
  const UInt64* const fault = recorder.use<UInt64>(net_->runtime().faults().word());
  const size_t count = net_->learnables().size();
  for (size_t i = 0; i < count; ++i) {
    const auto& [blob, lr_mult, decay_mult, data, diff] = net_->learnables()[i];
    float* const gradient = recorder.use_variable(diff, blob->count());
    if (lr_mult == 0) {
      recorder.fill(blob->count(), gradient, 0);
      continue;
    }
    const float decay = params_.real("weight_decay") * decay_mult;
    const auto rows = [&](float* values) { return rows_of(*blob, values); };
    const Tensor<float> weights = rows(recorder.use_variable(data, blob->count()));
    map_rows(recorder, *blob, weights,
             Update{.clock = clock,
                    .fault = fault,
                    .rule = rule,
                    .lr_mult = lr_mult,
                    .decay = {l1 ? decay : 0, l1 ? 0 : decay},
                    .weights = weights,
                    .diff = rows(gradient),
                    .first = rows(recorder.use(history_[i]->data())),
                    .second = rows(rule.keeps_two() ? recorder.use(history_[count + i]->data())
                                                    : nullptr)});
  }
  for (size_t i = 0; i < averages_.size(); ++i) {
    const Blob& blob = *averages_[i];
    float* const weights = recorder.use_variable(net_->learnables()[i].data, blob.count());
    const Tensor<float> average = rows_of(blob, recorder.use(blob.data()));
    map_rows(recorder, blob, average,
             AverageWeights{clock, fault, rows_of(blob, weights).readonly(), average});
  }
}

}  // namespace caffe

#endif
