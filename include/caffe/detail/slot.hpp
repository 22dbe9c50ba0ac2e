#pragma once

#include <unordered_set>

#include "caffe/buffer.hpp"

namespace caffe {

// A program's name for some memory, which a frame provides when the program runs.
struct Slot {
  Index bytes;
  int variable = -1;      // the number of a blob's data or diff, if it is one of those
  BufferPtr buffer = {};  // or else a layer's own buffer
  bool steady = false;    // it rarely changes between runs, unless they write it themselves

  // Nobody outside the program can see a hidden slot, so it may get another layout, share its
  // memory or never be computed. It starts with any contents, or with zeros if nothing writes it
  // first.
  bool hidden() const { return variable < 0 && !buffer; }
};

using SlotPtr = std::shared_ptr<Slot>;
using SlotSet = std::unordered_set<const Slot*>;

inline SlotPtr hidden_slot(Index floats) { return std::make_shared<Slot>(Slot{4 * floats}); }

}  // namespace caffe
