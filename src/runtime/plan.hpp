#pragma once

#include "graph/graph.hpp"
#include "runtime/program.hpp"

namespace caffe {

class Plan;

// Something that can be run on a net: some passes and the steps around them.
struct Routine {
  std::string name;  // routines with the same name record the same steps
  bool forward, backward;
  Index passes;  // in one run
  std::function<void(const Plan&, Recorder&)> recording;
  // It leaves nothing for a later backward pass, so it can reuse the activations' memory.
  bool discards = false;
};

// What has been done to a net: the graph passes that changed it, and the kernels that it runs.
struct Explanation {
  std::vector<std::string> passes;
  std::vector<Kernel> kernels;
};

// A graph after its passes, from which programs are recorded. It holds as long as no shape
// changes and no hidden buffer is revealed.
class Plan {
 public:
  Plan(Graph graph, BackendPtr backend, Faults& faults, bool optimised);

  const Graph& graph() const { return graph_; }
  void record_forward(Recorder& recorder) const;
  void record_backward(Recorder& recorder) const;

  // Records and compiles a program if there is none of that name. It lasts until the next call.
  Program& program(const Routine& routine);

  Explanation explain() const;

 private:
  void find_kept();
  void place_activations();
  std::shared_ptr<void> shared_memory(Index bytes);

  Graph graph_;
  BackendPtr backend_;
  Faults& faults_;
  bool optimised_;
  std::vector<std::string> passes_;
  BufferSet kept_;     // what the forward pass leaves for the backward pass
  Arena activations_;  // the places of most of that in the shared memory
  std::shared_ptr<void> shared_;
  Index shared_bytes_ = 0;
  std::unordered_map<std::string, std::unique_ptr<Program>> programs_;
};

}  // namespace caffe
