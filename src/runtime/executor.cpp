#include "runtime/executor.hpp"

#include <algorithm>
#include <utility>

namespace caffe {

const Routine Executor::kForward{"forward", true, false, 1, &Plan::record_forward};
const Routine Executor::kBackward{"backward", false, true, 1, &Plan::record_backward};

void Executor::load(Graph graph, std::vector<LayerPtr> layers) {
  graph_ = std::move(graph);
  layers_ = std::move(layers);
  plan_.reset();
  journal_.clear();
}

Plan& Executor::plan() {
  if (!plan_) {
    plan_.emplace(graph_, backend_, faults_, optimise_);
    journal_.set_sources(sources());
  }
  return *plan_;
}

Journal::Sources Executor::sources() const {
  Journal::Sources result;
  const auto add = [](std::vector<BufferPtr>& list, BufferSet& seen, const BufferPtr& buffer) {
    if (buffer && !buffer->hidden() && seen.insert(buffer.get()).second) list.push_back(buffer);
  };
  BufferSet weights, inputs, visible;
  for (const Node& node : graph_.nodes) {
    for (const Parameter& param : node.params) add(result.weights, weights, param.data);
    for (const int top : node.top) {
      const Value& value = graph_.values[top];
      if (node.bottom.empty()) add(result.inputs, inputs, value.data);
      if (value.loss_weight != 0) add(result.inputs, inputs, value.diff);
      add(result.visible, visible, value.data);
      add(result.visible, visible, value.diff);
    }
  }
  for (const LayerPtr& layer : layers_) {
    add(result.inputs, inputs, layer->cursor());
    for (const BufferPtr& buffer : layer->state()) add(result.inputs, inputs, buffer);
  }
  return result;
}

Index Executor::prepare_layers(Index least) {
  Index ready = Shape::kMaxCount;
  for (const LayerPtr& layer : layers_) ready = min(ready, layer->prepare(least));
  return ready;
}

void Executor::launch(const Routine& routine, Index times, Index& launched) {
  if (routine.backward && !routine.forward && activations_lost_) replay({});
  if (routine.forward || routine.backward) activations_lost_ = optimise_ && routine.discards;
  Program& program = plan().program(routine);
  while (launched < times) {
    const Index left = times - launched;
    const Index runs =
        routine.forward ? min(left, prepare_layers(routine.passes) / routine.passes) : left;
    program.run(runs - 1);
    launched += runs - 1;
    if (optimise_ && runs == left && (routine.forward || routine.backward))
      journal_.note(routine.forward, routine.backward, routine.passes);
    program.run();
    ++launched;
  }
}

void Executor::run(const Routine& routine, Index times) {
  Index launched = 0;
  launch(routine, times, launched);
  if (faults_.has_checks()) faults_.raise_if_reported();
  backend_->synchronize();
}

void Executor::run_range(int first, int last, bool backward) {
  std::vector<BufferPtr> hidden;
  for (const Value& value : graph_.values) {
    if (value.data->hidden() || value.diff->hidden())
      hidden.insert(hidden.end(), {value.data, value.diff});
  }
  if (std::exchange(optimise_, false)) plan_.reset();
  reveal(hidden);
  journal_.clear();
  const auto record = [=](const Plan& plan, Recorder& recorder) {
    const Graph& graph = plan.graph();
    for (int i = first; backward && i >= last; --i) graph.record_backward(recorder, graph.nodes[i]);
    for (int i = first; !backward && i <= last; ++i) graph.record_forward(recorder, graph.nodes[i]);
  };
  run({text(backward ? "backward " : "forward ", first, ' ', last), !backward, backward, 1,
       record});
}

void Executor::reveal(const std::vector<BufferPtr>& buffers) {
  BufferSet revealed;
  for (const BufferPtr& buffer : buffers) {
    if (buffer->hidden()) revealed.insert(buffer.get());
    buffer->reveal();
  }
  if (!revealed.empty()) plan_.reset();
  if (!plan_ && !journal_.entries().empty()) replay(revealed);
}

void Executor::replay(const BufferSet& revealed) {
  // Whatever was visible before stays as it is, with any changes that its users have made.
  const Journal::Sources current = sources();
  std::vector<BufferPtr> untouched{faults_.word()};
  for (const auto* list : {&current.weights, &current.inputs, &current.visible}) {
    std::ranges::copy_if(*list, std::back_inserter(untouched),
                         [&](const BufferPtr& buffer) { return !revealed.contains(buffer.get()); });
  }
  for (const Node& node : graph_.nodes) {
    for (const Parameter& param : node.params) untouched.push_back(param.diff);
  }
  Checkpoint present(untouched, cpu_backend());
  present.save();

  for (const Journal::Entry& entry : journal_.entries()) {
    entry.weights->restore();
    entry.others->restore();
    for (Index pass = 0; pass < entry.repeats; ++pass) {
      if (entry.forward) {
        prepare_layers(1);
        plan().program(kForward).run();
      }
      if (entry.backward) plan().program(kBackward).run();
    }
  }
  present.restore();
  backend_->synchronize();
}

std::vector<StageTime> Executor::profile(const Routine& routine) {
  prepare_layers(routine.passes);
  return plan().program(routine).profile();
}

}  // namespace caffe
