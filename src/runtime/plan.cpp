#include "runtime/plan.hpp"

#include "graph/passes.hpp"

namespace caffe {

Plan::Plan(Graph graph, BackendPtr backend, Faults& faults, bool optimised)
    : graph_(std::move(graph)),
      backend_(std::move(backend)),
      faults_(faults),
      optimised_(optimised) {
  if (optimised) passes_ = optimise(graph_, *backend_);
  find_kept();
  if (optimised) place_activations();
}

void Plan::find_kept() {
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

// What depends only on the weights has to last longer, so it is not among them.
void Plan::place_activations() {
  if (kept_.empty()) return;
  Recorder recorder(backend_, &faults_);
  record_forward(recorder);
  std::vector<Step> steps = prune_dead_steps(recorder.take_steps(), kept_);
  take_preparation(steps, recorder.steady_buffers());
  for (const Step& step : steps) {
    for (const Access& access : step.accesses) {
      const Buffer* const buffer = access.buffer.get();
      if (access.writes && buffer->hidden() && kept_.contains(buffer) &&
          activations_.offsets.emplace(buffer, activations_.bytes).second) {
        activations_.bytes += Arena::size_of(buffer);
      }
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

std::shared_ptr<void> Plan::shared_memory(Index bytes) {
  if (bytes <= shared_bytes_) return shared_;
  // The programs that use the old memory will be made again if they are needed.
  std::erase_if(programs_,
                [&](const auto& entry) { return shared_ && entry.second->uses(shared_); });
  shared_ = nullptr, shared_bytes_ = 0;
  shared_ = backend_->allocate(bytes);
  shared_bytes_ = bytes;
  return shared_;
}

Explanation Plan::explain() const {
  Explanation explanation{passes_, {}};
  for (const auto& [name, program] : programs_) program->list_kernels(explanation.kernels);
  return explanation;
}

Program& Plan::program(const Routine& routine) {
  const auto found = programs_.find(routine.name);
  if (found != programs_.end()) return *found->second;
  Recorder recorder(backend_, &faults_);
  routine.recording(*this, recorder);
  Placement placement{kept_, [this](Index bytes) { return shared_memory(bytes); }};
  if (routine.discards) {
    for (const auto& [buffer, offset] : activations_.offsets) placement.kept.erase(buffer);
  } else if (activations_.bytes > 0 && (routine.forward || routine.backward)) {
    placement.fixed = activations_;
  } else {
    placement.shared = {};
  }
  auto program = std::make_unique<Program>(recorder, placement, optimised_);
  return *(programs_[routine.name] = std::move(program));
}

}  // namespace caffe
