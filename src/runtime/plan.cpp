#include "runtime/plan.hpp"

#include <algorithm>

#include "graph/passes.hpp"

namespace caffe {

const Routine Plan::kForward{.name = "forward", .record = &Graph::record_forward, .forward = true};
const Routine Plan::kBackward{
    .name = "backward", .record = &Graph::record_backward, .backward = true};

Plan::Plan(Graph graph, Purpose purpose, Context& context)
    : graph_(std::move(graph)), purpose_(purpose), context_(context) {
  if (purpose == Purpose::kLiteral) return;
  passes_ = optimise(graph_, *context_.backend);
  if (!graph_.is_interrupted) return;
  const Recording& forward = recorded_[kForward.name] = record(kForward);
  activations_ = place_activations(forward, recorded_[kBackward.name] = record(kBackward));
}

Recording Plan::record(const Routine& routine) const {
  Recorder recorder(context_.backend, &context_.faults, graph_.any_size);
  recorder.set_workers(context_.workers);
  routine.record(graph_, recorder);
  return recorder.take();
}

Activations place_activations(const Recording& forward, Recording& backward,
                              const SlotSet& remade) {
  Activations activations;
  prune_dead_steps(backward, SlotFlags(backward.slots.size()));
  SlotSet needed;
  for (const Step& step : backward.steps) {
    for (const Access& access : step.accesses) needed.insert(backward.slots[access.slot].get());
  }
  for (const Step& step : forward.steps) {
    for (const Access& access : step.accesses) {
      const Slot* const slot = forward.slots[access.slot].get();
      if (access.writes && slot->hidden() && needed.contains(slot) && !remade.contains(slot) &&
          activations.offsets.emplace(slot, activations.bytes).second) {
        activations.bytes += Arena::size_of(*slot);
      }
    }
  }
  return activations;
}

Frame& Plan::frame(const Routine& routine, bool replays) {
  const auto found = frames_[replays].find(routine.name);
  if (found != frames_[replays].end()) return found->second;
  auto recorded = recorded_.extract(routine.name);
  const bool optimise = purpose_ != Purpose::kLiteral;
  const Program::Options options{.optimise = optimise,
                                 .activations = &activations_,
                                 .prepared = optimise && !replays ? &context_.prepared : nullptr};
  const auto program = std::make_shared<const Program>(
      recorded ? std::move(recorded.mapped()) : record(routine), *context_.backend, options);
  return frames_[replays].try_emplace(routine.name, program, context_.backend).first->second;
}

Explanation Plan::explain() const {
  Explanation explanation{passes_, {}};
  for (const auto& [name, frame] : frames_[false]) {
    for (const Program::Part* part : {&frame.program().preparation, &frame.program().body})
      std::ranges::move(kernels_of(part->stages), std::back_inserter(explanation.kernels));
  }
  return explanation;
}

}  // namespace caffe
