// An imitation of libcuda.so.1 that runs kernels on the CPU, with a fibre for each GPU thread.
// A warp runs as far as it can before the next one starts, and every other block takes them in
// reverse order, so a missing barrier gives a wrong result.
#include "cuda/driver.hpp"

#include <dlfcn.h>
#include <ucontext.h>

#include <bit>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <functional>
#include <mutex>
#include <utility>
#include <vector>

#include "emulator.hpp"

namespace emulator {
namespace {

constexpr int kThreads = 256, kStackBytes = 256 << 10, kSharedBytes = 227 << 10;

struct Kernel {
  void (*run)(void** arguments);
  int arguments;
};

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

[[gnu::noinline]] void jump(void** to) { __builtin_longjmp(to, 1); }

[[gnu::noinline]] void switch_to(void** from, void** to) {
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

[[gnu::noinline]] void start(Fibre& fibre) {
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

void run_block(unsigned block, unsigned shared_bytes) {
  void* const shared = std::malloc(shared_bytes);
  std::memset(shared, 0xff, shared_bytes);  // NaN
  for (unsigned i = 0; i < kThreads; ++i) {
    fibres[i].thread = {{i}, {block}, shared};
    fibres[i].done = fibres[i].exchanges = 0;
  }
  for (live = kThreads; live > 0;) {
    bool stuck = true;
    for (int warp = 0; warp < kThreads / 32; ++warp) {
      for (progress = true; std::exchange(progress, false); stuck &= !progress) {
        for (int lane = 0; lane < 32; ++lane) {
          running = &fibres[(32 * warp + lane) ^ (block % 2 ? kThreads - 1 : 0)];
          if (!running->done) switch_to(scheduler, running->resume);
        }
      }
    }
    if (stuck) std::fputs("the threads of a block wait for each other\n", stderr), std::abort();
  }
  std::free(shared);
}

using Graph = std::vector<std::function<void()>>;
thread_local Graph* capturing;
std::mutex device;

}  // namespace

const Thread& current() { return running->thread; }

void sync_block() { wait(block_barrier, live); }

const Words* exchange(unsigned mask, const Words& own) {
  const unsigned thread = running->thread.thread.x, first = thread / 32 * 32;
  Words* const shared = words[running->exchanges++ % 2];
  std::memcpy(shared[thread], own, sizeof own);
  wait(warp_barriers[first + std::countr_zero(mask)], std::popcount(mask));
  return shared + first;
}

extern "C" {

#define DOES_NOTHING(name) \
  int name() { return 0; }
DOES_NOTHING(cuCtxSynchronize)
DOES_NOTHING(cuCtxSetCurrent)
DOES_NOTHING(cuStreamSynchronize)
DOES_NOTHING(cuModuleUnload)
DOES_NOTHING(cuGetErrorString)

int cuInit(unsigned) {
  static std::once_flag started;
  std::call_once(started, [] {
    for (Fibre& fibre : fibres) start(fibre);
  });
  return 0;
}

int cuDeviceGetCount(int* count) { return *count = 1, 0; }
int cuDeviceGet(int* device, int) { return *device = 0; }
int cuDeviceGetName(char* name, int size, int) { return std::snprintf(name, size, "Emulator"), 0; }
int cuDeviceTotalMem_v2(size_t* bytes, int) { return *bytes = size_t(8) << 30, 0; }
int cuDevicePrimaryCtxRetain(void** context, int) { return *context = &device, 0; }

// Few multiprocessors, so that small problems give each several turns.
int cuDeviceGetAttribute(int* value, int which, int) {
  using namespace caffe::cuda;
  *value = which == kCapabilityMajor          ? 9
           : which == kMultiprocessorCount    ? 2
           : which == kMostSharedBytesInBlock ? kSharedBytes
                                              : 0;
  return 0;
}

int cuMemAlloc_v2(void** memory, size_t bytes) {
  return bytes > size_t(8) << 30 || posix_memalign(memory, 256, bytes) ? caffe::cuda::kOutOfMemory
                                                                       : 0;
}
int cuMemFree_v2(void* memory) { return std::free(memory), 0; }
int cuMemsetD8Async(void* to, unsigned char value, size_t bytes, void*) {
  return std::memset(to, value, bytes), 0;
}
int cuMemcpyHtoDAsync_v2(void* to, const void* from, size_t bytes, void*) {
  return std::memcpy(to, from, bytes), 0;
}
int cuMemcpyDtoHAsync_v2(void* to, const void* from, size_t bytes, void*) {
  return std::memcpy(to, from, bytes), 0;
}

// An image is the path of a shared library.
int cuModuleLoadData(void** module, const char* path) {
  *module = dlopen(path, RTLD_NOW);
  return *module ? 0 : (std::puts(dlerror()), 1);
}
int cuModuleGetFunction(void** function, void* module, const char*) {
  return !(*function = dlsym(module, "kernel"));
}
int cuFuncSetAttribute(void*, int, int shared_bytes) { return shared_bytes > kSharedBytes; }

int cuLaunchKernelEx(const caffe::cuda::LaunchConfig* config, Kernel* kernel, void*** arguments,
                     void**) {
  std::vector<void*> values;
  for (int i = 0; i < kernel->arguments; ++i) values.push_back(*arguments[i]);
  capturing->push_back([values, kernel, config = *config]() mutable {
    body = [&] { kernel->run(values.data()); };
    for (unsigned block = 0; block < config.grid[0]; ++block) run_block(block, config.shared_bytes);
  });
  return 0;
}

int cuStreamBeginCapture_v2(void*, int) { return capturing = new Graph, 0; }
int cuStreamEndCapture(void*, Graph** graph) { return *graph = capturing, 0; }
int cuGraphInstantiateWithFlags(Graph** instance, Graph* graph, unsigned long long) {
  return *instance = new Graph(*graph), 0;
}
int cuGraphDestroy(Graph* graph) { return delete graph, 0; }
int cuGraphExecDestroy(Graph* instance) { return delete instance, 0; }

int cuGraphLaunch(Graph* instance, void*) {
  const std::lock_guard lock(device);
  for (auto& launch : *instance) launch();
  return 0;
}
}

}  // namespace emulator
