// The data and diffs of a net's blobs and parameters, and where their values are.
#pragma once

#include <bit>

#include "runtime/journal.hpp"

namespace caffe {

// Whether the user keeps asking for something: after at least two of the last four passes.
class Habit {
 public:
  void note() { history_ |= 1; }
  void pass() { history_ = history_ << 1 & 0xf; }
  bool is_strong() const { return std::popcount(history_) >= 2; }
  bool is_forgotten() const { return history_ == 0; }

 private:
  unsigned history_ = 0;
};

struct Variable {
  enum State {
    kBlank,    // zeros
    kStored,   // in its buffer
    kVirtual,  // what a replay of `source` gives
    kLost,     // the pass that was to write it has failed
  };

  StoragePtr storage;
  State state = kBlank;
  EntryPtr source = {};  // also set for a stored value, until anyone may have changed it
  Habit looks = {};
  bool wanted = false;       // the next pass has been asked for it
  bool may_be_held = false;  // through a view

  // Pinned variables are always stored.
  bool is_pinned() const { return storage->pinned; }
  bool is_held();
};

class Variables final : public Memory {
 public:
  Variables(Context& context, SectionCache& sections) : context_(context), sections_(sections) {}

  int add(StoragePtr storage);
  Variable& operator[](int variable) { return variables_[variable]; }

  // Starts a run, in which each buffer's borrower is taken to write no more.
  void begin_run();
  Buffer& find(const Slot& slot, bool writes) override;
  Snapshot snapshot(int variable, Index bytes);

  // Puts the values in their buffers. If that fails, nothing has changed.
  void store(const std::vector<int>& variables);
  // Does that for someone outside, who may then change the value.
  void expose(int variable);
  void make_blank(int variable);

  // Before and after a pass that writes the variable. It does not store it if there is a `source`.
  void begin_writing(int variable, bool visible);
  void finish_writing(int variable, const EntryPtr& source);

 private:
  const BufferPtr& refreshed(const BufferPtr& buffer) const;
  void recall(EntryPtr entry, const std::vector<int>& variables);

  Context& context_;
  SectionCache& sections_;
  std::vector<Variable> variables_;
  UInt64 run_ = 0;
};

}  // namespace caffe
