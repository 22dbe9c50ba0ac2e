#include "plan/plan.hpp"

#include "plan/passes.hpp"

namespace caffe {

Plan::Plan(Graph graph, BackendPtr backend, Faults& faults, bool optimised)
    : graph_(std::move(graph)),
      backend_(std::move(backend)),
      faults_(faults),
      optimised_(optimised) {
  if (optimised) optimise(graph_, *backend_);

  BufferSet results;
  for (const Value& value : graph_.values)
    results.insert({value.data.get(), value.saved.get(), value.signs.get()});
  for (const Node& node : graph_.nodes) {
    for (const BufferPtr& workspace : node.workspaces) results.insert(workspace.get());
  }
  Recorder recorder(backend_, &faults_);
  record_backward(recorder);
  for (const Step& step : prune_dead_steps(recorder.take_steps(), {})) {
    for (const Access& access : step.accesses) {
      if (results.contains(access.buffer.get())) kept_.insert(access.buffer.get());
    }
  }
}

void Plan::record_forward(Recorder& recorder) const {
  for (const Node& node : graph_.nodes) graph_.record_forward(recorder, node);
}

void Plan::record_backward(Recorder& recorder) const {
  for (auto node = graph_.nodes.rbegin(); node != graph_.nodes.rend(); ++node) {
    graph_.record_backward(recorder, *node);
  }
}

Program& Plan::program(const std::string& name, const Recording& recording) {
  const auto found = programs_.find(name);
  if (found != programs_.end()) return found->second;
  Recorder recorder(backend_, &faults_);
  recording(*this, recorder);
  return programs_.try_emplace(name, recorder, kept_, optimised_).first->second;
}

}  // namespace caffe
