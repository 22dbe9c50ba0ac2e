#pragma once

#include "caffe/recorder.hpp"
#include "runtime/schedule.hpp"

namespace caffe {

struct StageTime {
  std::string steps;
  double seconds;
};

// Where a program's hidden buffers go.
struct Placement {
  BufferSet kept = {};  // these outlive a run, and the rest are overlaid
  // Memory of at least so many bytes that the plan's other programs use too. It holds the kept
  // buffers that `fixed` places there, or if there are none, the overlaid ones.
  std::function<std::shared_ptr<void>(Index)> shared = {};
  Arena fixed = {};
};

// Recorded steps, scheduled, given memory and compiled for their backend.
class Program {
 public:
  // Without `optimise`, steps run one at a time, in order, each buffer in memory of its own.
  explicit Program(Recorder& recorder, const Placement& placement = {}, bool optimise = true);

  // May return before a GPU has finished.
  void run(Index times = 1);
  // Does nothing if no buffer that it only reads has changed since this was last called.
  void run_if_outdated();

  bool uses(const std::shared_ptr<void>& memory) const {
    return arena_ == memory || fixed_ == memory;
  }

  void list_kernels(std::vector<Kernel>& kernels) const;

  // Times each stage by repeating it, which leaves the buffers with meaningless values.
  std::vector<StageTime> profile();

 private:
  explicit Program(BackendPtr backend) : backend_(std::move(backend)) {}
  void build(std::vector<Step> steps, const Placement& placement, bool optimise);
  void bind(const Arena& arena, const Placement& placement);

  BackendPtr backend_;
  std::unique_ptr<Program> preparation_;
  UInt64 version_run_ = 0;
  std::unordered_map<BufferPtr, bool> writes_;  // for each buffer with memory of its own
  std::shared_ptr<void> arena_, fixed_;
  std::vector<Stage> stages_;
  std::unique_ptr<Executable> executable_;
};

}  // namespace caffe
