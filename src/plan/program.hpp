#pragma once

#include "caffe/recorder.hpp"
#include "plan/schedule.hpp"

namespace caffe {

struct WaveTime {
  std::string steps;
  double seconds;
};

// Recorded steps, scheduled, given memory and compiled for their backend.
class Program {
 public:
  // `kept` are hidden buffers that outlive a run. Without `optimise`, steps run one at a time,
  // in order, each buffer in memory of its own.
  explicit Program(Recorder& recorder, const BufferSet& kept = {}, bool optimise = true);

  // May return before a GPU has finished.
  void run(Index times = 1);

  // Does nothing if no buffer that it only reads has changed since this was last called.
  void run_if_outdated();

  // Times each wave by repeating it, which leaves the buffers with meaningless values.
  std::vector<WaveTime> profile();

 private:
  explicit Program(BackendPtr backend) : backend_(std::move(backend)) {}
  void build(std::vector<Step> steps, const BufferSet& kept, bool optimise);
  void bind(const Arena& arena);

  BackendPtr backend_;
  std::unique_ptr<Program> preparation_;
  UInt64 version_run_ = 0;
  std::unordered_map<BufferPtr, bool> writes_;  // for each buffer outside the arena
  std::shared_ptr<void> arena_;
  std::vector<Wave> waves_;
  std::unique_ptr<Executable> executable_;
};

}  // namespace caffe
