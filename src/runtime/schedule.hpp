// What is done to a program's steps. It depends only on which slots each one reads and writes.
#pragma once

#include "caffe/detail/step.hpp"

namespace caffe {

// A flag for each of a recording's slots.
using SlotFlags = std::vector<char>;

// Drops the steps whose results reach neither a slot that is not hidden, nor a kept one.
void prune_dead_steps(Recording& recording, SlotFlags kept);

// Takes out the steps that depend only on steady slots, such as packing weights for inference.
std::vector<Step> take_preparation(Recording& recording, const SlotFlags& kept);

// Puts each step in the earliest stage that its dependencies allow.
std::vector<Stage> group_into_stages(std::vector<Step> steps, size_t slots);

// Places in one block of memory.
struct Arena {
  static constexpr Index kNowhere = -1;
  std::vector<Index> offsets;  // for each slot
  Index bytes = 0;

  static Index size_of(const Slot& slot) { return round_up(slot.bytes + 1, 256); }
};

enum class Sharing {
  kNone,
  kEqualSizes,  // so that each thread keeps its own part of the memory
  kAny,
};

// Places the hidden slots that are not kept, and are written before they are read. They share
// memory when their lifetimes do not overlap.
Arena overlay_slots(const std::vector<Stage>& stages, const std::vector<SlotPtr>& slots,
                    const SlotFlags& kept, Sharing sharing);

}  // namespace caffe
