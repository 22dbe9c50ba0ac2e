// An imitation of libcuda.so.1 that refuses what the real one would. It is written against NVIDIA's
// header and not ours, so that a wrong number or layout in src/backend/cuda/driver.hpp shows.
#include <cuda.h>
#include <dlfcn.h>

#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <map>
#include <mutex>
#include <vector>

#include "blocks.hpp"

namespace emulator {

// Set from Python.
struct Machine {
  char name[64];
  long driver_version, init_status, architecture, multiprocessors, memory_bytes, shared_bytes,
      pooled_shared_bytes, reserved_shared_bytes, registers;
};

}  // namespace emulator

extern "C" {
emulator::Machine machine;
}

struct CUfunc_st {
  struct Kernel {
    void (*run)(void** arguments);
    int arguments;
  } kernel;
  unsigned shared_bytes = 48 << 10;  // more has to be asked for
};

struct CUmod_st {
  CUfunc_st function;
};

struct CUgraphNode_st {
  CUfunc_st::Kernel kernel;
  std::vector<void*> arguments;
  unsigned blocks, shared_bytes;
  size_t index;
  std::vector<size_t> after;
};

struct CUgraph_st {
  std::deque<CUgraphNode_st> nodes;
};

struct CUgraphExec_st : CUgraph_st {};

struct CUctx_st {
  std::mutex mutex;
  std::map<CUdeviceptr, size_t> allocations;
  size_t allocated = 0;
  std::atomic<CUresult> fault = CUDA_SUCCESS;  // which no later call gets past
};

namespace emulator {
namespace {

CUctx_st& primary = *new CUctx_st;
thread_local CUcontext context;

CUresult expect(bool condition) { return condition ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE; }
CUresult usable() { return context ? context->fault.load() : CUDA_ERROR_INVALID_CONTEXT; }

template <class Action>
CUresult on_device(Action action) {
  const std::lock_guard lock(primary.mutex);
  return usable() ? usable() : action();
}

template <class Action>
CUresult on_memory(CUdeviceptr start, size_t bytes, CUstream stream, Action action) {
  return on_device([&] {
    auto next = primary.allocations.upper_bound(start);
    if (stream != CU_STREAM_PER_THREAD || next-- == primary.allocations.begin() ||
        start + bytes > next->first + next->second)
      return CUDA_ERROR_INVALID_VALUE;
    return action(reinterpret_cast<void*>(start)), CUDA_SUCCESS;
  });
}

void run(CUgraph_st& graph, size_t index, std::vector<bool>& done) {
  if (done[index]) return;
  done[index] = true;
  CUgraphNode_st& node = graph.nodes[index];
  for (const size_t earlier : node.after) run(graph, earlier, done);
  if (primary.fault) return;
  constexpr CUresult kResults[] = {CUDA_SUCCESS, CUDA_ERROR_MISALIGNED_ADDRESS,
                                   CUDA_ERROR_ILLEGAL_ADDRESS, CUDA_ERROR_LAUNCH_TIMEOUT};
  primary.fault = kResults[int(
      run_blocks([&] { node.kernel.run(node.arguments.data()); }, node.blocks, node.shared_bytes))];
}

}  // namespace
}  // namespace emulator

using namespace emulator;

CUresult cuDriverGetVersion(int* version) { return expect(*version = machine.driver_version); }
CUresult cuInit(unsigned) { return CUresult(machine.init_status); }

CUresult cuGetErrorString(CUresult error, const char** text) {
  static const std::map<CUresult, const char*> kTexts = {
      {CUDA_ERROR_INVALID_VALUE, "invalid argument"},
      {CUDA_ERROR_MISALIGNED_ADDRESS, "misaligned address"},
      {CUDA_ERROR_ILLEGAL_ADDRESS, "an illegal memory access was encountered"},
      {CUDA_ERROR_LAUNCH_TIMEOUT, "the threads of a block wait for each other"},
      {CUDA_ERROR_SYSTEM_DRIVER_MISMATCH, "the driver's library and kernel module differ"}};
  return expect(*text = kTexts.contains(error) ? kTexts.at(error) : nullptr);
}

CUresult cuDeviceGetCount(int* count) { return expect(*count = 1); }
CUresult cuDeviceGet(CUdevice* device, int ordinal) { return expect((*device = ordinal) == 0); }
CUresult cuDeviceTotalMem(size_t* bytes, CUdevice) { return expect(*bytes = machine.memory_bytes); }
CUresult cuDeviceGetName(char* name, int size, CUdevice) {
  return expect(std::snprintf(name, size, "%s", machine.name));
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute which, CUdevice) {
  const std::map<CUdevice_attribute, long> values = {
      {CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, machine.architecture / 10},
      {CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, machine.architecture % 10},
      {CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, machine.multiprocessors},
      {CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN, machine.shared_bytes},
      {CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR, machine.pooled_shared_bytes},
      {CU_DEVICE_ATTRIBUTE_RESERVED_SHARED_MEMORY_PER_BLOCK, machine.reserved_shared_bytes},
      {CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_MULTIPROCESSOR, machine.registers}};
  if (values.contains(which)) *value = values.at(which);
  return expect(values.contains(which));
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* held, CUdevice) { return expect(*held = &primary); }
CUresult cuCtxSetCurrent(CUcontext chosen) { return expect((context = chosen) == &primary); }
CUresult cuCtxSynchronize() { return usable(); }
CUresult cuStreamSynchronize(CUstream) { return usable(); }

CUresult cuMemAlloc(CUdeviceptr* address, size_t bytes) {
  return on_device([&] {
    void* memory;
    if (bytes == 0) return CUDA_ERROR_INVALID_VALUE;
    if (primary.allocated + bytes > machine.memory_bytes || posix_memalign(&memory, 256, bytes))
      return CUDA_ERROR_OUT_OF_MEMORY;
    *address = CUdeviceptr(std::memset(memory, kPoison, bytes));
    primary.allocated += primary.allocations[*address] = bytes;
    return CUDA_SUCCESS;
  });
}

CUresult cuMemFree(CUdeviceptr address) {
  return on_memory(address, 1, CU_STREAM_PER_THREAD, [&](void* memory) {
    const size_t bytes = primary.allocations.extract(address).mapped();
    primary.allocated -= bytes;
    explicit_bzero(memory, bytes);  // so that a later use of it gives other results
    std::free(memory);
  });
}

CUresult cuMemsetD8Async(CUdeviceptr to, unsigned char value, size_t bytes, CUstream stream) {
  return on_memory(to, bytes, stream, [&](void* memory) { std::memset(memory, value, bytes); });
}
CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void* from, size_t bytes, CUstream stream) {
  return on_memory(to, bytes, stream, [&](void* memory) { std::memcpy(memory, from, bytes); });
}
CUresult cuMemcpyDtoHAsync(void* to, CUdeviceptr from, size_t bytes, CUstream stream) {
  return on_memory(from, bytes, stream, [&](void* memory) { std::memcpy(to, memory, bytes); });
}

CUresult cuMemcpyDtoDAsync(CUdeviceptr to, CUdeviceptr from, size_t bytes, CUstream stream) {
  const void* source;
  const CUresult found = on_memory(from, bytes, stream, [&](void* memory) { source = memory; });
  return found ? found : cuMemcpyHtoDAsync(to, source, bytes, stream);
}

// An image is the path of a shared library.
CUresult cuModuleLoadData(CUmodule* module, const void* path) {
  return on_device([&] {
    void* const library = dlopen(static_cast<const char*>(path), RTLD_NOW);
    if (!library) return std::puts(dlerror()), CUDA_ERROR_INVALID_IMAGE;
    return expect(*module =
                      new CUmod_st{{*static_cast<CUfunc_st::Kernel*>(dlsym(library, "kernel"))}});
  });
}
CUresult cuModuleUnload(CUmodule module) { return delete module, usable(); }
CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char*) {
  return expect(*function = &module->function);
}

CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute which, int bytes) {
  if (which != CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES || bytes > machine.shared_bytes)
    return CUDA_ERROR_INVALID_VALUE;
  function->shared_bytes = bytes;
  return usable();
}

CUresult cuGraphCreate(CUgraph* graph, unsigned) { return expect(*graph = new CUgraph_st); }
CUresult cuGraphDestroy(CUgraph graph) { return delete graph, usable(); }
CUresult cuGraphExecDestroy(CUgraphExec instance) { return delete instance, usable(); }

CUresult cuGraphAddKernelNode(CUgraphNode* added, CUgraph graph, const CUgraphNode* after,
                              size_t count, const CUDA_KERNEL_NODE_PARAMS* launch) {
  if (launch->sharedMemBytes > launch->func->shared_bytes || launch->gridDimX == 0 ||
      launch->blockDimX != kThreads || launch->extra || launch->kern || launch->ctx ||
      launch->gridDimY * launch->gridDimZ * launch->blockDimY * launch->blockDimZ != 1)
    return CUDA_ERROR_INVALID_VALUE;
  CUgraphNode_st node{
      launch->func->kernel, {}, launch->gridDimX, launch->sharedMemBytes, graph->nodes.size()};
  for (int i = 0; i < node.kernel.arguments; ++i)
    node.arguments.push_back(*static_cast<void**>(launch->kernelParams[i]));
  for (size_t i = 0; i < count; ++i) node.after.push_back(after[i]->index);
  *added = &graph->nodes.emplace_back(node);
  return usable();
}

CUresult cuLaunchKernel(CUfunction function, unsigned x, unsigned y, unsigned z, unsigned block_x,
                        unsigned block_y, unsigned block_z, unsigned shared_bytes, CUstream,
                        void** arguments, void** extra) {
  const CUDA_KERNEL_NODE_PARAMS launch{function,     x,         y,    z, block_x, block_y, block_z,
                                       shared_bytes, arguments, extra};
  CUgraphExec_st graph;
  CUgraphNode node;
  const CUresult added = cuGraphAddKernelNode(&node, &graph, nullptr, 0, &launch);
  return added ? added : cuGraphLaunch(&graph, nullptr);
}

CUresult cuGraphAddDependencies(CUgraph, const CUgraphNode* from, const CUgraphNode* to,
                                const CUgraphEdgeData* edges, size_t count) {
  const CUgraphEdgeData programmatic{CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC, 0,
                                     CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC};
  if (machine.driver_version < 12030 || machine.architecture < 90) return CUDA_ERROR_NOT_SUPPORTED;
  for (size_t i = 0; i < count; ++i) {
    if (std::memcmp(&edges[i], &programmatic, sizeof programmatic)) return CUDA_ERROR_INVALID_VALUE;
    to[i]->after.push_back(from[i]->index);
  }
  return usable();
}

CUresult cuGraphInstantiateWithFlags(CUgraphExec* instance, CUgraph graph, unsigned long long) {
  *instance = new CUgraphExec_st{*graph};
  return usable();
}

// Later nodes go first unless an edge says otherwise.
CUresult cuGraphLaunch(CUgraphExec instance, CUstream) {
  return on_device([&] {
    std::vector<bool> done(instance->nodes.size());
    for (size_t i = done.size(); i-- > 0;) run(*instance, i, done);
    return CUDA_SUCCESS;
  });
}
