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

enum class Fault { kNone, kMisaligned, kOutsideSharedMemory, kDeadlock };

#pragma GCC visibility push(default)
// Ends the launch. As on a GPU, nothing runs after it.
void report(Fault fault);
const Thread& current();
void sync_block();
// Waits for the lanes in `mask`, and returns the words of all 32.
const Words* exchange(unsigned mask, const Words& own);
#pragma GCC visibility pop

}  // namespace emulator
