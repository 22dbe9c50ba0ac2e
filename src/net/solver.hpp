#pragma once

#include <optional>
#include <span>

#include "net/exchange.hpp"

namespace caffe {

struct Clock;

// The part of a solver that runs every iteration. Python owns the schedule: rates, tests, logs
// and snapshots.
class Solver {
 public:
  static constexpr Index kMostIterationsPerRun = 1024;
  static constexpr Index kRates = 4;  // for each iteration; see Rates

  // `params` is a SolverParameter.
  Solver(std::shared_ptr<Net> net, Params params);

  // Before the net's first pass. `statistics` are the learnables that forward passes update.
  void join(std::shared_ptr<const Workers> workers, const std::vector<int>& statistics);
  // Reads data, and returns how many iterations can run before more has to be read.
  Index read_ahead();
  // Replaces the gradients and statistics that the parameters hold with the workers' means.
  void exchange();
  const std::optional<Exchange>& exchanged() const { return exchange_; }

  // Runs one iteration for each set of rates, and returns the loss of each. If it throws,
  // `iteration` and the layers' places in their data are those of the iteration that failed. If
  // one fails in another worker, it returns the losses before that.
  std::vector<float> run(std::span<const float> rates);

  // Updates from the gradients that the parameters hold, and counts an iteration.
  void apply_update(std::span<const float> rates);

  // Times each stage of an iteration, and ruins the weights.
  std::vector<StageTime> profile();

  const std::shared_ptr<Net>& net() const { return net_; }
  // One blob for each learnable, then a second such block for rules that keep two.
  const Blobs& history() const { return history_; }
  // One blob for each learnable, if there is an ema_decay.
  const Blobs& averages() const { return averages_; }

  Index iteration = 0;

 private:
  Routine routine();
  void schedule(std::span<const float> rates);
  Clock* record_start(Recorder& recorder) const;
  void record_iteration(const Graph& graph, Recorder& recorder) const;
  void record_exchange(Recorder& recorder, Clock* clock) const;
  void record_clipping(Recorder& recorder, Clock* clock) const;
  void record_update(Recorder& recorder, Clock* clock) const;

  std::shared_ptr<Net> net_;
  Params params_;
  const std::string name_;
  Blobs history_, averages_;
  BufferPtr schedule_, results_;
  std::optional<Exchange> exchange_;
  // A finished schedule rewinds itself, so the next run at the same rates needs no upload.
  std::vector<float> finished_rates_;
};

}  // namespace caffe
