#include "runtime/schedule.hpp"

#include <algorithm>
#include <map>
#include <set>
#include <utility>

namespace caffe {
namespace {

// The free stretches of an arena, the last of which is endless.
class Gaps {
 public:
  explicit Gaps(bool equal_sizes) : equal_sizes_(equal_sizes) { add(0, Index(1) << 62); }

  // From the smallest that fits.
  Index take(Index bytes) {
    if (std::vector<Index>& starts = whole_[bytes]; !starts.empty()) {
      const Index warmest = starts.back();
      starts.pop_back();
      return warmest;
    }
    const auto [size, start] = *by_size_.lower_bound({bytes, 0});
    remove(start);
    if (size > bytes) add(start + bytes, size - bytes);
    return start;
  }

  void give(Index start, Index bytes) {
    if (equal_sizes_) return whole_[bytes].push_back(start);
    if (sizes_.contains(start + bytes)) bytes += remove(start + bytes);
    if (const auto next = sizes_.lower_bound(start);
        next != sizes_.begin() && std::prev(next)->first + std::prev(next)->second == start) {
      start = std::prev(next)->first;
      bytes += remove(start);
    }
    add(start, bytes);
  }

 private:
  void add(Index start, Index bytes) { by_size_.emplace(sizes_[start] = bytes, start); }

  Index remove(Index start) {
    const Index bytes = sizes_.extract(start).mapped();
    by_size_.erase({bytes, start});
    return bytes;
  }

  const bool equal_sizes_;
  std::map<Index, std::vector<Index>> whole_;  // stretches that are kept for their own size
  std::map<Index, Index> sizes_;               // by start
  std::set<std::pair<Index, Index>> by_size_;
};

}  // namespace

void prune_dead_steps(Recording& recording, SlotFlags kept) {
  SlotFlags& needed = kept;
  std::vector<Step> live;
  live.reserve(recording.steps.size());
  for (auto step = recording.steps.rbegin(); step != recording.steps.rend(); ++step) {
    const bool matters = std::ranges::any_of(step->accesses, [&](const Access& access) {
      return access.writes && (!recording.slots[access.slot]->hidden() || needed[access.slot]);
    });
    if (!matters && !step->on_host) continue;
    for (const Access& access : step->accesses) needed[access.slot] = true;
    live.push_back(std::move(*step));
  }
  recording.steps.assign(std::move_iterator(live.rbegin()), std::move_iterator(live.rend()));
}

std::vector<Step> take_preparation(Recording& recording, const SlotFlags& kept) {
  std::vector<int> writers(recording.slots.size());
  for (const Step& step : recording.steps) {
    for (const Access& access : step.accesses) writers[access.slot] += access.writes;
  }
  SlotFlags prepared(writers.size());
  const auto is_steady = [&](const Access& access) {
    const Slot& slot = *recording.slots[access.slot];
    if (access.writes) return slot.hidden() && !kept[access.slot] && writers[access.slot] == 1;
    return prepared[access.slot] || (slot.steady && writers[access.slot] == 0);
  };
  std::vector<Step> taken, left;
  for (Step& step : recording.steps) {
    const bool prepares = std::ranges::all_of(step.accesses, is_steady) &&
                          !std::ranges::all_of(step.accesses, &Access::writes);
    for (const Access& access : step.accesses) prepared[access.slot] |= prepares && access.writes;
    (prepares ? taken : left).push_back(std::move(step));
  }
  recording.steps = std::move(left);
  return taken;
}

std::vector<Stage> group_into_stages(std::vector<Step> steps, size_t slots) {
  struct Earliest {
    Index read = 0, write = 0;
  };
  std::vector<Earliest> earliest(slots);
  std::vector<Stage> stages;
  // The steps between two of the host's fill separate parts of what it takes, so to each other
  // they are like readers.
  SlotFlags is_for_host(slots);
  for (const Step& step : steps) {
    if (step.on_host) is_for_host[step.accesses[0].slot] = true;
  }
  const auto excludes = [&](const Step& step, const Access& access) {
    return is_for_host[access.slot] ? bool(step.on_host) : access.writes;
  };
  Index last_on_host = 0;
  for (Step& step : steps) {
    Index stage = step.on_host ? last_on_host : 0;
    for (const Access& access : step.accesses) {
      const Earliest& slot = earliest[access.slot];
      stage = max(stage, excludes(step, access) ? slot.write : slot.read);
    }
    for (const Access& access : step.accesses) {
      Earliest& slot = earliest[access.slot];
      slot.write = max(slot.write, stage + 1);
      if (excludes(step, access)) slot.read = stage + 1;
    }
    if (step.on_host) last_on_host = stage;
    if (stage == std::ssize(stages)) stages.emplace_back();
    stages[stage].push_back(std::move(step));
  }
  return stages;
}

Arena overlay_slots(const std::vector<Stage>& stages, const std::vector<SlotPtr>& slots,
                    const SlotFlags& kept, Sharing sharing) {
  std::vector<size_t> last_use(slots.size());
  for (size_t s = 0; s < stages.size(); ++s) {
    for (const Step& step : stages[s]) {
      for (const Access& access : step.accesses) last_use[access.slot] = s;
    }
  }

  Arena arena{std::vector<Index>(slots.size(), Arena::kNowhere)};
  Gaps gaps(sharing == Sharing::kEqualSizes);
  SlotFlags seen = kept;
  std::vector<std::vector<int>> ending(stages.size());
  for (size_t s = 0; s < stages.size(); ++s) {
    for (const Step& step : stages[s]) {
      for (const Access& access : step.accesses) {
        const Slot& slot = *slots[access.slot];
        if (std::exchange(seen[access.slot], true) || !slot.hidden() || !access.writes) continue;
        const Index offset = arena.offsets[access.slot] = gaps.take(Arena::size_of(slot));
        arena.bytes = max(arena.bytes, offset + Arena::size_of(slot));
        if (sharing != Sharing::kNone) ending[last_use[access.slot]].push_back(access.slot);
      }
    }
    for (const int slot : ending[s]) gaps.give(arena.offsets[slot], Arena::size_of(*slots[slot]));
  }
  return arena;
}

}  // namespace caffe
