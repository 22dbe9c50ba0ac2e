#include "runtime/program.hpp"

namespace caffe {
namespace {

SlotPtr slot_of(const BufferPtr& buffer) {
  return std::make_shared<Slot>(Slot{buffer->bytes(), -1, buffer});
}

}  // namespace

Program::Program(Recording recording, const Backend& backend, const Options& options)
    : slots(recording.slots), places(slots.size()) {
  SlotFlags kept(slots.size());
  for (size_t i = 0; options.activations && i < slots.size(); ++i) {
    const auto found = options.activations->offsets.find(slots[i].get());
    kept[i] = found != options.activations->offsets.end();
    if (kept[i]) places[i] = {Place::kActivations, found->second};
  }
  prune_dead_steps(recording, kept);
  if (options.prepared) prepare(take_preparation(recording, kept), *options.prepared);

  Arena arena;
  if (options.optimise) {
    body.stages = group_into_stages(std::move(recording.steps), slots.size());
    // Taking memory over from another core's cache is slower than fetching it anew.
    const Index cached = backend.cached_bytes();
    if (cached > 0) arena = overlay_slots(body.stages, slots, kept, Sharing::kEqualSizes);
    if (cached == 0 || arena.bytes > cached)
      arena = overlay_slots(body.stages, slots, kept, Sharing::kAny);
  } else {
    for (Step& step : recording.steps) body.stages.emplace_back().push_back(std::move(step));
    arena = overlay_slots(body.stages, slots, kept, Sharing::kNone);
  }
  arena_bytes = arena.bytes;
  for (size_t i = 0; i < slots.size(); ++i) {
    if (arena.offsets[i] != Arena::kNowhere) places[i] = {Place::kArena, arena.offsets[i]};
  }
  list_uses(preparation);
  list_uses(body);
}

void Program::prepare(std::vector<Step> steps, PreparedCache& cache) {
  for (const Step& step : steps) {
    preparing.push_back({cache.find(step, slots), step.accesses});
    auto result = preparing.back().prepared->results.begin();
    for (const Access& access : step.accesses) {
      if (access.writes) slots[access.slot] = slot_of(*result++);
    }
  }
  preparation.stages = group_into_stages(std::move(steps), slots.size());
}

void Program::list_uses(Part& part) {
  std::vector<int> positions(slots.size(), -1);
  for (const Stage& stage : part.stages) {
    for (const Step& step : stage) {
      for (const Access& access : step.accesses) {
        if (places[access.slot].region != Place::kBuffer) continue;
        SlotPtr& slot = slots[access.slot];
        if (slot->hidden()) slot = slot_of(std::make_shared<Buffer>(slot->bytes));  // of zeros
        if (positions[access.slot] < 0) {
          positions[access.slot] = int(part.uses.size());
          part.uses.push_back({access.slot, false});
        }
        part.uses[positions[access.slot]].writes |= access.writes;
      }
    }
  }
}

}  // namespace caffe
