// Keeps optimisation invisible. The journal remembers what the latest passes started from, so
// that they can run again under a new plan when someone first looks at a hidden blob.
#pragma once

#include <optional>

#include "runtime/program.hpp"

namespace caffe {

// A copy of some buffers, on their device.
class Checkpoint {
 public:
  Checkpoint(std::vector<BufferPtr> buffers, const BackendPtr& backend);

  // Does nothing if no buffer has changed since the last time.
  void save() { copy_->run_if_outdated(); }
  void restore() const;

 private:
  std::vector<BufferPtr> buffers_, copies_;
  std::optional<Program> copy_;
};

class Journal {
 public:
  struct Entry {
    bool forward, backward;
    Index repeats;
    // The weights are apart because inference does not change them.
    std::shared_ptr<Checkpoint> weights, others;
  };

  // `inputs` are the buffers besides the weights that a forward pass depends on, and `visible`
  // those that a backward pass on its own may depend on.
  struct Sources {
    std::vector<BufferPtr> weights, inputs, visible;
  };

  explicit Journal(BackendPtr backend) : backend_(std::move(backend)) {}

  void set_sources(Sources sources);
  void clear() { entries_.clear(); }

  // Call just before the passes run.
  void note(bool forward, bool backward, Index repeats);

  const std::vector<Entry>& entries() const { return entries_; }

 private:
  using Pool = std::vector<std::shared_ptr<Checkpoint>>;
  std::shared_ptr<Checkpoint> save(Pool& pool, const std::vector<BufferPtr>& buffers);

  BackendPtr backend_;
  Sources sources_;
  Pool weights_, inputs_, visible_;
  std::vector<Entry> entries_;
};

}  // namespace caffe
