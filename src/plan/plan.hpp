#pragma once

#include "plan/graph.hpp"
#include "plan/program.hpp"

namespace caffe {

// A graph after its passes, from which programs are recorded. It holds as long as no shape
// changes and no hidden buffer is revealed.
class Plan {
 public:
  using Recording = std::function<void(const Plan&, Recorder&)>;

  Plan(Graph graph, BackendPtr backend, Faults& faults, bool optimised);

  const Graph& graph() const { return graph_; }
  void record_forward(Recorder& recorder) const;
  void record_backward(Recorder& recorder) const;

  // Records and compiles a program the first time that its name is asked for.
  Program& program(const std::string& name, const Recording& recording);

 private:
  Graph graph_;
  BackendPtr backend_;
  Faults& faults_;
  bool optimised_;
  BufferSet kept_;  // what the forward pass leaves for the backward pass
  std::unordered_map<std::string, Program> programs_;
};

}  // namespace caffe
