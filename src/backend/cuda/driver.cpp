#include "backend/cuda/driver.hpp"

#include <dlfcn.h>

#include "caffe/detail/backend.hpp"
#include "caffe/error.hpp"

namespace caffe {
namespace cuda {

namespace {

void* library() {
  static void* const loaded = dlopen("libcuda.so.1", RTLD_NOW);
  return loaded;
}

}  // namespace

void* driver_symbol(const char* name) {
  require(library() != nullptr, "the NVIDIA driver (libcuda.so.1) is not installed");
  void* const symbol = dlsym(library(), name);
  require(symbol != nullptr, "the NVIDIA driver is too old: it has no ", name);
  return symbol;
}

void check(int status, const char* name) {
  if (status == 0) return;
  const char* message = nullptr;
  driver().error_string.status(status, &message);
  fail("CUDA error ", status, " in ", name, ": ", message ? message : "unknown");
}

const Driver& driver() {
  static const Driver loaded;
  return loaded;
}

void add_programmatic_edge(Handle graph, Handle from, Handle to) {
  static const Call<Handle, const Handle*, const Handle*, const ProgrammaticEdge*, std::size_t>
      add = "cuGraphAddDependencies_v2";
  const ProgrammaticEdge edge;
  add(graph, &from, &to, &edge, 1);
}

}  // namespace cuda

int cuda_driver_version() {
  int version = 0;
  if (cuda::library()) cuda::Call<int*>("cuDriverGetVersion").status(&version);
  return version;
}

std::vector<GpuProperties> list_gpus() {
  const cuda::Driver& cu = cuda::driver();
  const int status = cu.init.status(0);
  if (status == cuda::kNoDevice) return {};
  cuda::check(status, "cuInit");
  int count = 0;
  cu.device_count(&count);
  std::vector<GpuProperties> gpus;
  for (int ordinal = 0; ordinal < count; ++ordinal) {
    int device;
    cu.device(&device, ordinal);
    const auto attribute = [&](int which) {
      int value;
      cu.device_attribute(&value, which, device);
      return value;
    };
    char name[256];
    cu.device_name(name, sizeof name, device);
    std::size_t memory;
    cu.device_memory(&memory, device);
    gpus.push_back({
        .name = name,
        .architecture = 10 * attribute(cuda::kCapabilityMajor) + attribute(cuda::kCapabilityMinor),
        .multiprocessors = attribute(cuda::kMultiprocessorCount),
        .memory_bytes = Index(memory),
        .shared_bytes = attribute(cuda::kMostSharedBytesInBlock),
        .pooled_shared_bytes = attribute(cuda::kSharedBytesInMultiprocessor),
        .reserved_shared_bytes = attribute(cuda::kReservedSharedBytesInBlock),
        .registers = attribute(cuda::kRegistersInMultiprocessor),
    });
  }
  return gpus;
}

}  // namespace caffe
