// Keeps optimisation invisible. An entry of the journal is what a pass started from, so that a
// replay can work out any blob that the pass did not store.
#pragma once

#include "runtime/section.hpp"

namespace caffe {

struct Entry {
  SectionPtr section;
  Section::Visibility visible;
  bool any_size;
  std::vector<std::pair<int, Snapshot>> variables = {};
  std::vector<Snapshot> state = {};
  Index passes = 1;                     // forward passes in a row, of which the last counts
  std::shared_ptr<Entry> forward = {};  // set for a backward pass: the one that it followed
  int recalls = 0;
};

using EntryPtr = std::shared_ptr<Entry>;

// Runs passes again on memory of its own. It writes nothing else, but the buffers that it is given.
class Replay final : Memory {
 public:
  Replay(Context& context, SectionCache& sections) : context_(context), sections_(sections) {}

  // Leaves what some variables held after the entry's pass in these buffers.
  void recall(const Entry& entry, const std::unordered_map<int, BufferPtr>& targets);

  // Leaves the activations of a forward pass as a plan for some of its layers would have.
  void restore(const Entry& forward, const Section& section, Plan& plan, void* activations);

 private:
  struct Held {
    BufferPtr buffer;
    bool writable;
  };

  Buffer& find(const Slot& slot, bool writes) override;
  bool is_replay() const override { return true; }
  void load(const Entry& entry);
  void run_until(const Entry& forward, int end, const std::unordered_map<int, BufferPtr>& targets);
  void run(Plan& plan, const Routine& routine, void* activations = nullptr, Index times = 1);

  Context& context_;
  SectionCache& sections_;
  std::unordered_map<int, Held> variables_;
  std::unordered_map<const Buffer*, Held> state_;
  std::vector<BufferPtr> replaced_;  // a GPU may still be reading them
  Block arena_;
};

}  // namespace caffe
