#pragma once

#include "graph/building.hpp"
#include "runtime/frame.hpp"

namespace caffe {

// Something that can be run on a graph: some passes and the steps around them.
struct Routine {
  std::string name;  // routines with the same name record the same steps
  std::function<void(const Graph&, Recorder&)> record;
  bool forward = false, backward = false;
  Index passes = 1;  // in one run
  bool is_whole =
      false;  // it leaves nothing for a backward pass, so it can have the activations' memory
};

// What has been done to a net: the graph passes that changed it, and the kernels that it runs.
struct Explanation {
  std::vector<std::string> passes;
  std::vector<Kernel> kernels;
};

// What all the plans of one net work with.
struct Context {
  BackendPtr backend;
  Faults faults = {};
  PreparedCache prepared = {};
  std::shared_ptr<const Workers> workers = {};
};

// Places the hidden slots that a forward pass writes and its backward pass needs. The backward pass
// loses its dead steps, and makes the `remade` slots for itself.
Activations place_activations(const Recording& forward, Recording& backward,
                              const SlotSet& remade = {});

// The graph of some layers after its passes, and the programs that have been recorded from it.
class Plan {
 public:
  Plan(Graph graph, Purpose purpose, Context& context);

  static const Routine kForward, kBackward;

  const Activations& activations() const { return activations_; }

  // A replay's frame is apart, and prepares its own weights.
  Frame& frame(const Routine& routine, bool replays = false);

  Explanation explain() const;

 private:
  Recording record(const Routine& routine) const;

  Graph graph_;
  const Purpose purpose_;
  Context& context_;
  std::vector<std::string> passes_;
  Activations activations_;
  std::unordered_map<std::string, Recording> recorded_;  // and not yet made into programs
  std::unordered_map<std::string, Frame> frames_[2];
};

}  // namespace caffe
