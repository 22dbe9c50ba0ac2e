#pragma once

#include "caffe/recorder.hpp"
#include "runtime/preparation.hpp"
#include "runtime/schedule.hpp"

namespace caffe {

// Where the hidden slots lie that a forward pass keeps for the backward pass.
struct Activations {
  std::unordered_map<const Slot*, Index> offsets;
  Index bytes = 0;
};

// Scheduled steps over numbered slots. It has no memory and never changes, so any number of frames
// can run it.
class Program {
 public:
  struct Options {
    bool optimise = true;  // otherwise steps run one at a time, and no slots share memory
    const Activations* activations = nullptr;
    PreparedCache* prepared = nullptr;  // without it, weights are prepared in every run
  };

  Program(Recording recording, const Backend& backend, const Options& options);

  // A slot that a buffer stands behind.
  struct Use {
    int slot;
    bool writes;
  };
  struct Part {
    std::vector<Stage> stages;
    std::vector<Use> uses;
  };
  struct Place {
    enum { kBuffer, kArena, kActivations } region = kBuffer;
    Index offset = 0;
  };
  struct Preparing {
    std::shared_ptr<Prepared> prepared;
    std::vector<Access> accesses;
  };

  std::vector<SlotPtr> slots;
  std::vector<Place> places;  // for each slot
  Index arena_bytes = 0;
  Part preparation, body;
  std::vector<Preparing>
      preparing;  // each step of the preparation, in an order that they can run in

 private:
  void prepare(std::vector<Step> steps, PreparedCache& cache);
  void list_uses(Part& part);
};

}  // namespace caffe
