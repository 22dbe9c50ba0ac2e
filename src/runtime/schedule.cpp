#include "runtime/schedule.hpp"

#include <algorithm>
#include <map>
#include <set>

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

std::vector<Step> prune_dead_steps(std::vector<Step> steps, const BufferSet& kept) {
  BufferSet needed = kept;
  std::vector<Step> live;
  for (auto step = steps.rbegin(); step != steps.rend(); ++step) {
    const bool matters = std::ranges::any_of(step->accesses, [&](const Access& access) {
      return access.writes && (!access.buffer->hidden() || needed.contains(access.buffer.get()));
    });
    if (!matters) continue;
    for (const Access& access : step->accesses) needed.insert(access.buffer.get());
    live.push_back(std::move(*step));
  }
  std::ranges::reverse(live);
  return live;
}

std::vector<Step> take_preparation(std::vector<Step>& steps, const BufferSet& steady) {
  std::unordered_map<const Buffer*, int> writers;
  for (const Step& step : steps) {
    for (const Access& access : step.accesses) writers[access.buffer.get()] += access.writes;
  }
  BufferSet prepared;
  const auto is_steady = [&](const Access& access) {
    const Buffer* const buffer = access.buffer.get();
    if (access.writes) return buffer->hidden() && writers[buffer] == 1;
    return prepared.contains(buffer) || (steady.contains(buffer) && writers[buffer] == 0);
  };
  std::vector<Step> taken, left;
  for (Step& step : steps) {
    const bool prepares = std::ranges::all_of(step.accesses, is_steady) &&
                          !std::ranges::all_of(step.accesses, &Access::writes);
    for (const Access& access : step.accesses) {
      if (prepares && access.writes) prepared.insert(access.buffer.get());
    }
    (prepares ? taken : left).push_back(std::move(step));
  }
  steps = std::move(left);
  return taken;
}

std::vector<Stage> group_into_stages(std::vector<Step> steps) {
  struct Earliest {
    Index read = 0, write = 0;
  };
  std::unordered_map<const Buffer*, Earliest> earliest;
  std::vector<Stage> stages;
  for (Step& step : steps) {
    Index stage = 0;
    for (const Access& access : step.accesses) {
      const Earliest& buffer = earliest[access.buffer.get()];
      stage = max(stage, access.writes ? buffer.write : buffer.read);
    }
    for (const Access& access : step.accesses) {
      Earliest& buffer = earliest[access.buffer.get()];
      buffer.write = max(buffer.write, stage + 1);
      if (access.writes) buffer.read = stage + 1;
    }
    if (stage == std::ssize(stages)) stages.emplace_back();
    stages[stage].push_back(std::move(step));
  }
  return stages;
}

Arena overlay_buffers(const std::vector<Stage>& stages, const BufferSet& kept, bool equal_sizes) {
  std::unordered_map<const Buffer*, size_t> last_use;
  for (size_t w = 0; w < stages.size(); ++w) {
    for (const Step& step : stages[w]) {
      for (const Access& access : step.accesses) last_use[access.buffer.get()] = w;
    }
  }

  Arena arena;
  Gaps gaps(equal_sizes);
  BufferSet seen = kept;
  std::vector<std::vector<const Buffer*>> ending(stages.size());
  for (size_t w = 0; w < stages.size(); ++w) {
    for (const Step& step : stages[w]) {
      for (const Access& access : step.accesses) {
        const Buffer* const buffer = access.buffer.get();
        // A buffer that is read before it is written must keep its zeros.
        if (!seen.insert(buffer).second || !buffer->hidden() || !access.writes) continue;
        const Index offset = arena.offsets[buffer] = gaps.take(Arena::size_of(buffer));
        arena.bytes = max(arena.bytes, offset + Arena::size_of(buffer));
        ending[last_use[buffer]].push_back(buffer);
      }
    }
    for (const Buffer* buffer : ending[w]) gaps.give(arena.offsets[buffer], Arena::size_of(buffer));
  }
  return arena;
}

}  // namespace caffe
