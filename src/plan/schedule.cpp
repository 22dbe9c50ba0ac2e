#include "plan/schedule.hpp"

#include <algorithm>
#include <map>

namespace caffe {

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

std::vector<Wave> group_into_waves(std::vector<Step> steps) {
  struct Earliest {
    Index read = 0, write = 0;
  };
  std::unordered_map<const Buffer*, Earliest> earliest;
  std::vector<Wave> waves;
  for (Step& step : steps) {
    Index wave = 0;
    for (const Access& access : step.accesses) {
      const Earliest& buffer = earliest[access.buffer.get()];
      wave = greater(wave, access.writes ? buffer.write : buffer.read);
    }
    for (const Access& access : step.accesses) {
      Earliest& buffer = earliest[access.buffer.get()];
      buffer.write = greater(buffer.write, wave + 1);
      if (access.writes) buffer.read = wave + 1;
    }
    if (wave == std::ssize(waves)) waves.emplace_back();
    waves[wave].push_back(std::move(step));
  }
  return waves;
}

Arena overlay_buffers(const std::vector<Wave>& waves, const BufferSet& kept) {
  std::unordered_map<const Buffer*, const Wave*> last_use;
  for (const Wave& wave : waves) {
    for (const Step& step : wave) {
      for (const Access& access : step.accesses) last_use[access.buffer.get()] = &wave;
    }
  }

  Arena arena;
  BufferSet seen = kept;
  std::map<Index, const Buffer*> occupied;
  const auto size_of = Arena::size_of;
  for (const Wave& wave : waves) {
    for (const Step& step : wave) {
      for (const Access& access : step.accesses) {
        const Buffer* const buffer = access.buffer.get();
        // A buffer that is read before it is written must keep its zeros.
        if (!seen.insert(buffer).second || !buffer->hidden() || !access.writes) continue;
        Index offset = 0;
        for (const auto& [start, other] : occupied) {
          if (offset + size_of(buffer) <= start) break;
          offset = start + size_of(other);
        }
        occupied[offset] = buffer;
        arena.offsets[buffer] = offset;
        arena.bytes = greater(arena.bytes, offset + size_of(buffer));
      }
    }
    std::erase_if(occupied, [&](const auto& entry) { return last_use[entry.second] == &wave; });
  }
  return arena;
}

}  // namespace caffe
