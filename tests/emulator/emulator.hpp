// What the imitation driver offers the kernels that it runs.
#pragma once

namespace emulator {

struct Coordinate {
  unsigned x;
};

struct Thread {
  Coordinate thread, block;
  void* shared_memory;
};

// What each lane of a warp contributes to an instruction.
using Words = float[8];

#pragma GCC visibility push(default)
const Thread& current();
void sync_block();
// Waits for the lanes in `mask`, and returns the words of all 32.
const Words* exchange(unsigned mask, const Words& own);
#pragma GCC visibility pop

}  // namespace emulator
