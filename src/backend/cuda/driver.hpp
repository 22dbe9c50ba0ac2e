// The few CUDA driver calls that we make. The driver is loaded on first use, so one installation
// works with or without it, and building needs no toolkit. The emulator implements these calls
// against NVIDIA's own header, which checks the numbers and layouts here.
#pragma once

#include <cstddef>

namespace caffe::cuda {

using Handle = void*;

// CU_STREAM_PER_THREAD: nets that run on different threads share the GPU without further set-up.
inline const Handle kStream = reinterpret_cast<Handle>(2);

inline constexpr int kOutOfMemory = 2, kNoDevice = 100;
inline constexpr int kMultiprocessorCount = 16, kCapabilityMajor = 75, kCapabilityMinor = 76;
inline constexpr int kSharedBytesInMultiprocessor = 81, kRegistersInMultiprocessor = 82;
inline constexpr int kMostSharedBytesInBlock = 97, kReservedSharedBytesInBlock = 111;
inline constexpr int kMaxDynamicSharedBytes = 8;

struct KernelNode {
  Handle function;
  unsigned grid[3], block[3];
  unsigned shared_bytes;
  void** arguments;
  void** extra = nullptr;
  Handle kernel = nullptr, context = nullptr;
};

// Lets a kernel start once the one before it says so.
struct ProgrammaticEdge {
  static constexpr int kSinceDriver = 12030;
  unsigned char from_port = 1, to_port = 0, type = 1, reserved[5] = {};
};

void* driver_symbol(const char* name);
void check(int status, const char* name);

template <class... Arguments>
class Call {
 public:
  Call(const char* name)
      : name_(name), function_(reinterpret_cast<int (*)(Arguments...)>(driver_symbol(name))) {}
  int status(Arguments... arguments) const { return function_(arguments...); }
  void operator()(Arguments... arguments) const { check(status(arguments...), name_); }

 private:
  const char* name_;
  int (*function_)(Arguments...);
};

struct Driver {
  Call<unsigned> init = "cuInit";
  Call<int, const char**> error_string = "cuGetErrorString";
  Call<int*> device_count = "cuDeviceGetCount";
  Call<int*, int> device = "cuDeviceGet";
  Call<char*, int, int> device_name = "cuDeviceGetName";
  Call<int*, int, int> device_attribute = "cuDeviceGetAttribute";
  Call<std::size_t*, int> device_memory = "cuDeviceTotalMem_v2";
  Call<Handle*, int> retain_context = "cuDevicePrimaryCtxRetain";
  Call<> synchronize_context = "cuCtxSynchronize";
  Call<Handle> set_context = "cuCtxSetCurrent";

  Call<void**, std::size_t> allocate = "cuMemAlloc_v2";
  Call<void*> free = "cuMemFree_v2";
  Call<void*, unsigned char, std::size_t, Handle> set_bytes = "cuMemsetD8Async";
  Call<void*, const void*, std::size_t, Handle> upload = "cuMemcpyHtoDAsync_v2";
  Call<void*, const void*, std::size_t, Handle> download = "cuMemcpyDtoHAsync_v2";
  Call<void*, const void*, std::size_t, Handle> copy = "cuMemcpyDtoDAsync_v2";
  Call<Handle> synchronize = "cuStreamSynchronize";

  Call<Handle*, const void*> load_module = "cuModuleLoadData";
  Call<Handle> unload_module = "cuModuleUnload";
  Call<Handle*, Handle, const char*> module_function = "cuModuleGetFunction";
  Call<Handle, int, int> set_function_attribute = "cuFuncSetAttribute";

  // The function, its grid and block, shared bytes, stream, arguments and extras.
  Call<Handle, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, Handle, void**,
       void**>
      launch_kernel = "cuLaunchKernel";

  Call<Handle*, unsigned> create_graph = "cuGraphCreate";
  Call<Handle*, Handle, const Handle*, std::size_t, const KernelNode*> add_kernel =
      "cuGraphAddKernelNode_v2";
  Call<Handle*, Handle, unsigned long long> instantiate = "cuGraphInstantiateWithFlags";
  Call<Handle> destroy_graph = "cuGraphDestroy";
  Call<Handle, Handle> launch_graph = "cuGraphLaunch";
  Call<Handle> destroy_instance = "cuGraphExecDestroy";
};

const Driver& driver();

// Only for drivers from ProgrammaticEdge::kSinceDriver on.
void add_programmatic_edge(Handle graph, Handle from, Handle to);

}  // namespace caffe::cuda
