#pragma once

#include "caffe/layer.hpp"
#include "runtime/journal.hpp"
#include "runtime/plan.hpp"

namespace caffe {

// Runs a net's graph, and plans again whenever a hidden buffer is revealed.
class Executor {
 public:
  Executor(BackendPtr backend, bool optimise)
      : backend_(std::move(backend)), optimise_(optimise), journal_(backend_) {}

  // `graph` has one node for each layer.
  void load(Graph graph, std::vector<LayerPtr> layers);

  // Returns when the work is done, and throws what its kernels have reported.
  void run(const Routine& routine, Index times = 1);
  // The same without waiting or checking. `launched` counts the runs, also if reading data fails.
  void launch(const Routine& routine, Index times, Index& launched);
  void forward() { run(kForward); }
  void backward() { run(kBackward); }

  // Runs nodes first .. last, downwards if `backward`. From then on nothing is hidden or fused.
  void run_range(int first, int last, bool backward);

  // Gives a buffer the contents that running layer by layer would have, now and from now on.
  void reveal(const std::vector<BufferPtr>& buffers);

  std::vector<StageTime> profile(const Routine& routine);

  Explanation explain() { return plan().explain(); }

  Faults& faults() { return faults_; }

  static const Routine kForward, kBackward;

 private:
  Plan& plan();
  Journal::Sources sources() const;
  Index prepare_layers(Index least);
  void replay(const BufferSet& revealed);

  BackendPtr backend_;
  bool optimise_, activations_lost_ = false;
  Graph graph_;
  std::vector<LayerPtr> layers_;
  Faults faults_;
  std::optional<Plan> plan_;
  Journal journal_;
};

}  // namespace caffe
