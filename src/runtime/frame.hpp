#pragma once

#include "runtime/program.hpp"

namespace caffe {

struct StageTime {
  std::string steps;
  double seconds;
};

// What a run works on: the net's own blobs, or a replay's.
class Memory {
 public:
  // For a slot that is not hidden. The buffer has to outlive the run.
  virtual Buffer& find(const Slot& slot, bool writes) = 0;
  virtual bool is_replay() const { return false; }

 protected:
  ~Memory() = default;
};

// Memory without fixed contents, which only grows.
class Block {
 public:
  void* reserve(Backend& backend, Index bytes);

 private:
  std::shared_ptr<void> memory_;
  Index bytes_ = 0;
};

// A program with an address for each slot, ready to run. It owns none of that memory, and is
// compiled again only if an address has changed.
class Frame {
 public:
  Frame(std::shared_ptr<const Program> program, BackendPtr backend);

  const Program& program() const { return *program_; }

  // Does all that may fail for want of memory, and changes no contents.
  void bind(Memory& memory, Block& arena, void* activations);
  // May return before a GPU has finished.
  void run(Index times = 1);

  // Times each stage by repeating it, which leaves the buffers with meaningless values.
  std::vector<StageTime> profile();

 private:
  std::vector<Stage> bound(const Program::Part& part) const;
  void launch(const Program::Part& part, Executable& executable, Index times);
  void prepare_if_outdated();

  std::shared_ptr<const Program> program_;
  BackendPtr backend_;
  std::vector<Buffer*> buffers_;  // these three are for each slot
  std::vector<void*> addresses_;
  std::vector<UInt64> stamps_;
  void *arena_ = nullptr, *activations_ = nullptr;
  std::unique_ptr<Executable> preparation_, body_;
  bool preparation_moved_ = true, body_moved_ = true;
};

}  // namespace caffe
