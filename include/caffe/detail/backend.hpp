#pragma once

#include <cstring>
#include <functional>
#include <memory>

#include "caffe/detail/step.hpp"
#include "caffe/kernel/convolution.hpp"

namespace caffe {

class Recorder;

class Executable {
 public:
  virtual ~Executable() = default;
  // May return before the work is done.
  virtual void launch(Index times) = 0;
};

// A device: its memory, its way of running steps, and its convolution kernels.
class Backend {
 public:
  virtual ~Backend() = default;

  virtual bool is_gpu() const = 0;
  virtual std::string name() const = 0;
  virtual int ordinal() const { return 0; }

  // Returns zeroed memory.
  virtual std::shared_ptr<void> allocate(Index bytes) = 0;
  // The same with any contents.
  virtual std::shared_ptr<void> allocate_scratch(Index bytes) { return allocate(bytes); }
  virtual void upload(void* /*device*/, const void* /*host*/, Index /*bytes*/) {}
  virtual void download(void* /*host*/, const void* /*device*/, Index /*bytes*/) {}
  // Within the device. It may return before that is done.
  virtual void copy(void* to, const void* from, Index bytes) { std::memcpy(to, from, bytes); }
  virtual void synchronize() {}
  // Also waits for other libraries' work on the device.
  virtual void synchronize_all() {}

  virtual std::unique_ptr<Executable> compile(std::vector<Stage> stages) = 0;

  // For the self-check: whether a GPU's kernels always have 64-bit indices, or always take any
  // size.
  virtual bool has_wide_indices() const { return false; }
  virtual bool takes_any_size() const { return false; }
  // Which build of each functor the CPU runs.
  virtual cpu::InstructionSet instruction_set() const { return cpu::InstructionSet::kBaseline; }

  // For so many quads of problems, each with `slots` of memory and about `calls` in a loop.
  virtual Workgroups workgroups(Index quads, Index slots, Index calls) const = 0;
  // The memory that one of its workgroups, or any other block of threads, can have on the chip.
  virtual Index on_chip_bytes() const { return 0; }
  // About how much its threads hold in caches that they do not share.
  virtual Index cached_bytes() const { return 0; }

  struct Partials {
    PartialSums layout;
    const float* values;
    bool has_bias = true;
  };
  virtual void correlate(Recorder& recorder, const Correlation& product) const = 0;
  virtual Partials weight_gradient(Recorder& recorder, const WeightGradient& product) const = 0;
};

// Equal for products whose weights pack to the same thing. Weights change only at a program's end.
std::string packing_key(const Correlation& product);

using BackendPtr = std::shared_ptr<Backend>;

// Zeroed and aligned for any vector.
std::shared_ptr<void> allocate_host(Index bytes, bool zeroed = true);
// Refuses to allocate more than so many further bytes. A negative count lifts the limit.
void limit_host_memory(Index more_bytes);
// Compares on the CPU's threads.
bool same_bytes(const void* a, const void* b, Index bytes);

// Without a count of its own, it follows set_cpu_threads.
BackendPtr cpu_backend(int threads = 0);
// Slow and simple, for checking the others against.
BackendPtr plain_backend();
int cpu_threads();
// Affects nets that are planned afterwards.
void set_cpu_threads(int threads);

// Turns CUDA source files into loadable images.
using KernelCompiler = std::function<std::vector<std::string>(const std::vector<std::string>&)>;

struct GpuProperties {
  std::string name;
  int architecture;  // 90 for compute capability 9.0
  int multiprocessors;
  Index memory_bytes;
  Index shared_bytes;  // the most that one block can have
  // What the blocks on one multiprocessor divide among them, and the driver's share of each.
  Index pooled_shared_bytes, reserved_shared_bytes;
  int registers;

  // How many blocks a multiprocessor holds at once.
  int resident_blocks(Index block_shared_bytes, int thread_registers) const {
    return int(min(pooled_shared_bytes / max(block_shared_bytes + reserved_shared_bytes, 1),
                   registers / (kGpuBlockThreads * thread_registers)));
  }
};

// 12040 for a driver of CUDA 12.4, or 0 if there is none.
int cuda_driver_version();
// Loads the driver, but creates no context.
std::vector<GpuProperties> list_gpus();

struct GpuOptions {
  GpuProperties target;
  bool tf32;
  KernelCompiler compiler;
  // Sees a program's kernels before any is loaded, and throws if they may not run.
  std::function<void(const std::vector<Kernel>&)> admit = {};
  bool wide_indices = false, any_size = false;  // always, so that small nets can check them
};

BackendPtr cuda_backend(int ordinal, GpuOptions options);

// Compiles every kernel and runs none, so it needs no GPU.
BackendPtr cuda_compile_only_backend(GpuOptions options);

}  // namespace caffe
