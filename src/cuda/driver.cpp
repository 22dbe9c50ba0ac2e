#include "cuda/driver.hpp"

#include <dlfcn.h>

#include "caffe/backend.hpp"
#include "caffe/error.hpp"

namespace caffe {
namespace cuda {

void* driver_symbol(const char* name) {
  static void* const library = dlopen("libcuda.so.1", RTLD_NOW);
  require(library != nullptr, "the NVIDIA driver (libcuda.so.1) is not installed");
  void* const symbol = dlsym(library, name);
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

}  // namespace cuda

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
    gpus.push_back({name,
                    10 * attribute(cuda::kCapabilityMajor) + attribute(cuda::kCapabilityMinor),
                    attribute(cuda::kMultiprocessorCount), Index(memory),
                    attribute(cuda::kMostSharedBytesInBlock)});
  }
  return gpus;
}

}  // namespace caffe
