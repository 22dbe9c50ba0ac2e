#include "caffe/detail/backend.hpp"

#include <map>

#include "backend/cuda/codegen.hpp"
#include "backend/cuda/convolution.hpp"
#include "backend/cuda/driver.hpp"
#include "caffe/error.hpp"
#include "core/relocatable.hpp"

namespace caffe {
namespace cuda {
namespace {

// Everything that needs no driver.
class CompilingBackend : public Backend, public StreamingBackend {
 public:
  explicit CompilingBackend(GpuOptions options) : options_(std::move(options)) {}

  bool is_gpu() const override { return true; }
  std::string name() const override { return options_.target.name; }

  bool has_wide_indices() const override { return options_.wide_indices; }
  bool takes_any_size() const override { return options_.any_size; }
  Index on_chip_bytes() const override { return options_.target.shared_bytes; }

  // Wider workgroups while their loops leave threads idle, two fit a multiprocessor and all have
  // work.
  Workgroups workgroups(Index quads, Index slots, Index calls) const override {
    const GpuProperties& gpu = options_.target;
    const Index wanted = 2 * gpu.multiprocessors;
    int lanes = 4;
    while (lanes < 32 && 2 * lanes * calls <= kGpuBlockThreads && 4 * quads >= 2 * lanes * wanted &&
           gpu.resident_blocks(Workgroups{1, 2 * lanes, slots, 1}.gpu_bytes(), 128) >= 2) {
      lanes *= 2;
    }
    // The same number of turns for each.
    const Index sets = ceil_div(4 * quads, lanes), turns = ceil_div(sets, wanted);
    return {ceil_div(sets, turns), lanes, slots, turns};
  }

  void correlate(Recorder& recorder, const Correlation& product) const override {
    record_correlation(recorder, product, options_);
  }

  Partials weight_gradient(Recorder& recorder, const WeightGradient& product) const override {
    return record_weight_gradient(recorder, product, options_);
  }

  std::shared_ptr<void> allocate(Index bytes) override { return allocate_host(bytes); }

  std::unique_ptr<Executable> compile(std::vector<Stage> stages) override {
    struct Idle final : Executable {
      void launch(Index) override {}
    };
    std::vector<std::string> sources;
    for (Launch& launch : launches_of(stages)) sources.push_back(std::move(launch.source));
    options_.compiler(sources);
    return std::make_unique<Idle>();
  }

  std::unique_ptr<Relocatable> compile_relocatable(std::vector<Stage> stages) override {
    struct Idle final : Relocatable {
      void launch(std::span<void* const>, void*) override {}
    };
    compile(std::move(stages));
    return std::make_unique<Idle>();
  }

 protected:
  std::vector<Launch> launches_of(const std::vector<Stage>& stages) const {
    if (options_.admit) options_.admit(kernels_of(stages));
    return generate_launches(stages, options_.target);
  }

  GpuOptions options_;
};

// A driver object that is released in its own context, on whichever thread drops it last.
std::shared_ptr<void> own(Handle handle, Handle context, const Call<Handle>& release) {
  return {handle, [context, &release](Handle held) {
            if (driver().set_context.status(context) == 0) release.status(held);
          }};
}

struct GraphExecutable final : Executable {
  void launch(Index times) override {
    driver().set_context(context);
    for (Index i = 0; instance && i < times; ++i) driver().launch_graph(instance.get(), kStream);
  }

  Handle context;
  std::vector<std::shared_ptr<void>> modules;
  std::shared_ptr<void> instance;
};

// Launches kernel by kernel: a graph would have to be edited for each run's addresses. Until then,
// an argument that is a pointer holds a mark, its slot's number and an offset.
struct StreamExecutable final : Relocatable {
  static constexpr int kOffsetBits = 41, kMarkBit = 62;

  static void* placeholder(int slot) {
    return reinterpret_cast<void*>(Int64(1) << kMarkBit | Int64(slot) << kOffsetBits);
  }

  void launch(std::span<void* const> slots, void* stream) override {
    driver().set_context(context);
    std::vector<Int64> values;
    std::vector<void*> arguments;
    for (size_t i = 0; i < launches.size(); ++i) {
      values = launches[i].arguments;
      arguments.clear();
      for (Int64& value : values) {
        arguments.push_back(&value);
        if (value >> kMarkBit != 1) continue;
        const int slot = int((value - (Int64(1) << kMarkBit)) >> kOffsetBits);
        value += reinterpret_cast<Int64>(slots[slot]) - reinterpret_cast<Int64>(placeholder(slot));
      }
      driver().launch_kernel(functions[i], unsigned(launches[i].blocks), 1, 1, kGpuBlockThreads, 1,
                             1, unsigned(launches[i].shared_bytes), stream, arguments.data(),
                             nullptr);
    }
  }

  void wait(void* stream) override { driver().synchronize(stream); }

  Handle context;
  std::vector<Launch> launches;
  std::vector<std::shared_ptr<void>> modules;
  std::vector<Handle> functions;
};

class CudaBackend final : public CompilingBackend {
 public:
  CudaBackend(int ordinal, GpuOptions options)
      : CompilingBackend(std::move(options)), ordinal_(ordinal) {
    int device;
    driver().init(0);
    driver().device(&device, ordinal);
    driver().retain_context(&context_, device);
  }

  std::shared_ptr<void> allocate(Index bytes) override {
    const std::shared_ptr<void> memory = allocate_scratch(bytes);
    driver().set_bytes(memory.get(), 0, bytes, kStream);
    synchronize();
    return memory;
  }

  std::shared_ptr<void> allocate_scratch(Index bytes) override {
    void* memory;
    const int status = cu().allocate.status(&memory, max(bytes, 1));
    if (status == kOutOfMemory) {
      throw OutOfMemory(text("out of memory on the GPU, which has ",
                             mebibytes(options_.target.memory_bytes), ": could not allocate ",
                             mebibytes(bytes)));
    }
    check(status, "cuMemAlloc");
    return own(memory, context_, driver().free);
  }

  // Transfers finish before they return, since another thread's stream may use the buffer next.
  void upload(void* device, const void* host, Index bytes) override {
    cu().upload(device, host, bytes, kStream);
    synchronize();
  }

  void download(void* host, const void* device, Index bytes) override {
    cu().download(host, device, bytes, kStream);
    synchronize();
  }

  void copy(void* to, const void* from, Index bytes) override {
    cu().copy(to, from, bytes, kStream);
  }

  void synchronize() override { cu().synchronize(kStream); }
  void synchronize_all() override { cu().synchronize_context(); }
  int ordinal() const override { return ordinal_; }

  std::unique_ptr<Executable> compile(std::vector<Stage> stages) override {
    std::vector<Launch> launches = launches_of(stages);
    auto executable = std::make_unique<GraphExecutable>();
    executable->context = context_;
    executable->modules = load(launches);
    if (!launches.empty()) executable->instance = instantiate(launches, executable->modules);
    return executable;
  }

  std::unique_ptr<Relocatable> compile_relocatable(std::vector<Stage> stages) override {
    for (Stage& stage : stages) {
      for (Step& step : stage) {
        for (const Access& access : step.accesses)
          step.bind(access, StreamExecutable::placeholder(access.slot));
      }
    }
    auto executable = std::make_unique<StreamExecutable>();
    executable->context = context_;
    executable->launches = launches_of(stages);
    executable->modules = load(executable->launches);
    for (size_t i = 0; i < executable->launches.size(); ++i)
      executable->functions.push_back(entry_point(executable->launches[i], executable->modules[i]));
    return executable;
  }

 private:
  Handle entry_point(const Launch& launch, const std::shared_ptr<void>& module) const {
    Handle function;
    cu().module_function(&function, module.get(), kEntryPoint);
    driver().set_function_attribute(function, kMaxDynamicSharedBytes, int(launch.shared_bytes));
    return function;
  }

  const Driver& cu() const {
    driver().set_context(context_);
    return driver();
  }

  // A module for each launch. Programs with the same kernel share it.
  std::vector<std::shared_ptr<void>> load(const std::vector<Launch>& launches) {
    std::map<std::string, std::shared_ptr<void>> needed;
    std::vector<std::string> missing;
    {
      const std::lock_guard lock(mutex_);
      std::erase_if(loaded_, [](const auto& entry) { return entry.second.expired(); });
      for (const Launch& launch : launches) {
        const auto [entry, added] = needed.emplace(launch.source, loaded_[launch.source].lock());
        if (added && !entry->second) missing.push_back(launch.source);
      }
    }
    const std::vector<std::string> images = missing.empty() ? missing : options_.compiler(missing);
    for (size_t i = 0; i < missing.size(); ++i) {
      Handle module;
      cu().load_module(&module, images[i].c_str());
      const std::lock_guard lock(mutex_);
      loaded_[missing[i]] = needed[missing[i]] = own(module, context_, driver().unload_module);
    }
    std::vector<std::shared_ptr<void>> modules;
    for (const Launch& launch : launches) modules.push_back(needed[launch.source]);
    return modules;
  }

  // From explicit nodes, since any other thread's CUDA call could break a stream capture.
  std::shared_ptr<void> instantiate(std::vector<Launch>& launches,
                                    const std::vector<std::shared_ptr<void>>& modules) const {
    // From Hopper on, a kernel is set up while the one before it runs; see begin_stage.
    const bool overlaps = options_.target.architecture >= 90 &&
                          cuda_driver_version() >= ProgrammaticEdge::kSinceDriver;
    Handle graph, previous = nullptr, instance;
    cu().create_graph(&graph, 0);
    const std::shared_ptr<void> graph_owner = own(graph, context_, driver().destroy_graph);
    for (size_t i = 0; i < launches.size(); ++i) {
      Launch& launch = launches[i];
      Handle node;
      std::vector<void*> arguments;
      for (Int64& argument : launch.arguments) arguments.push_back(&argument);
      const KernelNode kernel{.function = entry_point(launch, modules[i]),
                              .grid = {unsigned(launch.blocks), 1, 1},
                              .block = {kGpuBlockThreads, 1, 1},
                              .shared_bytes = unsigned(launch.shared_bytes),
                              .arguments = arguments.data()};
      const bool waits = previous && !overlaps;
      driver().add_kernel(&node, graph, waits ? &previous : nullptr, waits, &kernel);
      if (previous && overlaps) add_programmatic_edge(graph, previous, node);
      previous = node;
    }
    driver().instantiate(&instance, graph, 0);
    return own(instance, context_, driver().destroy_instance);
  }

  const int ordinal_;
  Handle context_;
  std::mutex mutex_;
  std::map<std::string, std::weak_ptr<void>> loaded_;
};

}  // namespace
}  // namespace cuda

BackendPtr cuda_backend(int ordinal, GpuOptions options) {
  return std::make_shared<cuda::CudaBackend>(ordinal, std::move(options));
}

BackendPtr cuda_compile_only_backend(GpuOptions options) {
  return std::make_shared<cuda::CompilingBackend>(std::move(options));
}

}  // namespace caffe
