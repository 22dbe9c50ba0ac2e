#include "runtime/journal.hpp"

namespace caffe {

Buffer& Replay::find(const Slot& slot, bool writes) {
  Held& held = slot.buffer ? state_[slot.buffer.get()] : variables_[slot.variable];
  if (!held.buffer)
    held = {slot.buffer ? slot.buffer : std::make_shared<Buffer>(slot.bytes), !slot.buffer};
  if (writes && !held.writable) {
    replaced_.push_back(held.buffer);
    held = {held.buffer->clone(), true};
  }
  return *held.buffer;
}

void Replay::load(const Entry& entry) {
  const auto hold = [&](Held& held, const Snapshot& snapshot) {
    replaced_.push_back(held.buffer);
    held = {snapshot.contents(), false};
  };
  for (const auto& [variable, snapshot] : entry.variables) hold(variables_[variable], snapshot);
  for (const Snapshot& snapshot : entry.state) hold(state_[snapshot.source().get()], snapshot);
  context_.backend->synchronize_all();  // another thread's run may have started the copies
}

void Replay::run(Plan& plan, const Routine& routine, void* activations, Index times) {
  Frame& frame = plan.frame(routine, true);
  frame.bind(*this, arena_, activations);
  frame.run(times);
  context_.backend->synchronize();
}

// The entry's earlier passes, and then its last one up to the layer before `end`.
void Replay::run_until(const Entry& forward, int end,
                       const std::unordered_map<int, BufferPtr>& targets) {
  const auto run_layers = [&](int count, Index times) {
    if (count == 0 || times == 0) return;
    const SectionPtr section =
        sections_.find(forward.section->first, std::span(forward.section->layers).first(count));
    Section::Visibility visible;
    for (const Section::Member& member : section->members)
      visible.push_back(member.on_boundary || targets.contains(member.variable));
    run(*section->plan(visible, {.purpose = Purpose::kInference, .any_size = forward.any_size},
                       context_),
        Plan::kForward, nullptr, times);
  };
  load(forward);
  run_layers(int(forward.section->layers.size()), forward.passes - 1);
  run_layers(end - forward.section->first, 1);
}

void Replay::restore(const Entry& forward, const Section& section, Plan& plan, void* activations) {
  run_until(forward, section.first, {});
  run(plan, Plan::kForward, activations);
}

void Replay::recall(const Entry& entry, const std::unordered_map<int, BufferPtr>& targets) {
  Section& section = *entry.section;
  Section::Visibility visible = entry.visible;
  int end = 0;
  for (size_t i = 0; i < visible.size(); ++i) {
    const auto target = targets.find(section.members[i].variable);
    if (target == targets.end()) continue;
    if (entry.forward) target->second->clear();
    variables_[target->first] = {target->second, true};
    visible[i] = true;
    end = max(end, section.members[i].last_writer + 1);
  }
  if (!entry.forward) return run_until(entry, end, targets);

  const std::shared_ptr<Plan> plan = section.plan(
      visible, {.purpose = Purpose::kPasses, .learns = false, .any_size = entry.any_size},
      context_);
  Block block;
  void* const activations = block.reserve(*context_.backend, plan->activations().bytes);
  restore(*entry.forward, section, *plan, activations);
  load(entry);
  run(*plan, Plan::kBackward, activations);
}

}  // namespace caffe
