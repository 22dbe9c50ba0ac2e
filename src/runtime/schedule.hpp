// The passes that work on steps. They know only which buffers each step reads and writes.
#pragma once

#include <unordered_map>
#include <unordered_set>

#include "caffe/detail/step.hpp"

namespace caffe {

// Drops the steps whose results reach neither a visible buffer nor a kept one.
std::vector<Step> prune_dead_steps(std::vector<Step> steps, const BufferSet& kept);

// Takes out the steps that depend only on steady buffers, such as packing weights for inference.
std::vector<Step> take_preparation(std::vector<Step>& steps, const BufferSet& steady);

// Puts each step in the earliest stage that its dependencies allow.
std::vector<Stage> group_into_stages(std::vector<Step> steps);

struct Arena {
  std::unordered_map<const Buffer*, Index> offsets;
  Index bytes = 0;

  static Index size_of(const Buffer* buffer) { return round_up(buffer->bytes() + 1, 256); }

  // Null if the buffer has no place here.
  void* address(void* memory, const Buffer* buffer) const {
    const auto place = offsets.find(buffer);
    return place == offsets.end() ? nullptr : static_cast<std::byte*>(memory) + place->second;
  }
};

// Lets the hidden buffers that are not kept share memory when their lifetimes do not overlap.
// With `equal_sizes` only buffers of one size share, so each thread keeps its part of the memory.
Arena overlay_buffers(const std::vector<Stage>& stages, const BufferSet& kept, bool equal_sizes);

}  // namespace caffe
