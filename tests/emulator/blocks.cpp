// Runs a kernel's blocks on the CPU, with a fibre for each GPU thread. Whatever a GPU leaves open
// is made as awkward as it can be: blocks run in shuffled order, a warp runs as far as it can
// before the next one starts, every other block takes its warps in reverse, and shared memory
// starts as NaN.
#include "blocks.hpp"

#include <ucontext.h>

#include <algorithm>
#include <bit>
#include <cstdlib>
#include <cstring>
#include <numeric>
#include <random>
#include <utility>
#include <vector>

namespace emulator {
namespace {

constexpr int kStackBytes = 256 << 10, kFenceBytes = 64 << 10;

struct Barrier {
  int arrived = 0, round = 0;
};

struct Fibre {
  Thread thread;
  void* resume[5];
  bool done = true;
  int exchanges = 0;
};

Fibre fibres[kThreads], *running;
void* scheduler[5];
std::function<void()> body;
Barrier block_barrier, warp_barriers[kThreads];
Words words[2][kThreads];
int live;
bool progress;
Fault fault = Fault::kNone;

[[gnu::noipa]] void jump(void** to) { __builtin_longjmp(to, 1); }

[[gnu::noipa]] void switch_to(void** from, void** to) {
  if (!__builtin_setjmp(from)) jump(to);
}

void serve() {
  for (;;) {
    switch_to(running->resume, scheduler);
    body();
    running->done = progress = true;
    --live;
  }
}

[[gnu::noipa]] void start(Fibre& fibre) {
  static ucontext_t context;
  getcontext(&context);
  context.uc_stack = {std::malloc(kStackBytes), 0, kStackBytes};
  makecontext(&context, serve, 0);
  running = &fibre;
  if (!__builtin_setjmp(scheduler)) setcontext(&context);
}

void wait(Barrier& barrier, const int& expected) {
  ++barrier.arrived;
  progress = true;
  for (const int round = barrier.round; barrier.round == round;) {
    if (barrier.arrived < expected) {
      switch_to(running->resume, scheduler);
    } else {
      barrier = {0, round + 1};
    }
  }
  progress = true;
}

void run_block(unsigned block, void* shared) {
  for (unsigned i = 0; i < kThreads; ++i) {
    fibres[i].thread = {{i}, {block}, shared};
    fibres[i].done = fibres[i].exchanges = 0;
  }
  for (live = kThreads; live > 0 && fault == Fault::kNone;) {
    bool stuck = true;
    for (int warp = 0; warp < kThreads / 32; ++warp) {
      for (progress = true; std::exchange(progress, false); stuck &= !progress) {
        for (int lane = 0; lane < 32 && fault == Fault::kNone; ++lane) {
          running = &fibres[(32 * warp + lane) ^ (block % 2 ? kThreads - 1 : 0)];
          if (!running->done) switch_to(scheduler, running->resume);
        }
      }
    }
    if (stuck && fault == Fault::kNone) fault = Fault::kDeadlock;
  }
}

}  // namespace

Fault run_blocks(std::function<void()> kernel, unsigned blocks, unsigned shared_bytes) {
  [[maybe_unused]] static const bool started = (std::ranges::for_each(fibres, start), true);
  static std::mt19937 random;
  body = std::move(kernel);
  std::vector<unsigned> order(blocks);
  std::iota(order.begin(), order.end(), 0);
  std::ranges::shuffle(order, random);
  std::vector<unsigned char> shared(shared_bytes + kFenceBytes, kPoison);
  for (const unsigned block : order) {
    std::memset(shared.data(), kPoison, shared_bytes);
    run_block(block, shared.data());
  }
  if (std::count(shared.begin() + shared_bytes, shared.end(), kPoison) != kFenceBytes)
    fault = Fault::kOutsideSharedMemory;
  return fault;
}

void report(Fault found) {
  fault = found;
  jump(scheduler);
}

const Thread& current() { return running->thread; }

void sync_block() { wait(block_barrier, live); }

const Words* exchange(unsigned mask, const Words& own) {
  const unsigned thread = running->thread.thread.x, first = thread / 32 * 32;
  Words* const shared = words[running->exchanges++ % 2];
  std::memcpy(shared[thread], own, sizeof own);
  wait(warp_barriers[first + std::countr_zero(mask)], std::popcount(mask));
  return shared + first;
}

}  // namespace emulator
