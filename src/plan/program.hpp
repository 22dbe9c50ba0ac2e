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

  // Times each wave by repeating it, which leaves the buffers with meaningless values.
  std::vector<WaveTime> profile();

  // All the memory that it touches.
  Index bytes() const { return bytes_; }

 private:
  void bind(const Arena& arena);

  Index bytes_ = 0;
  BackendPtr backend_;
  std::unordered_map<BufferPtr, bool> writes_;  // for each buffer outside the arena
  std::shared_ptr<void> arena_;
  std::vector<Wave> waves_;
  std::unique_ptr<Executable> executable_;
};

}  // namespace caffe
