#include <sys/mman.h>
#include <sys/sysinfo.h>

#include <atomic>
#include <cstdint>
#include <cstdlib>
#include <fstream>

#include "caffe/detail/backend.hpp"
#include "caffe/error.hpp"

namespace caffe {
namespace {

// Linux promises more memory than it has, and kills the process that then uses it. So the limit is
// checked here: that of the machine, or of the control groups that a scheduler has put us in.
Index capacity() {
  struct sysinfo machine;
  sysinfo(&machine);
  Index least = Index(machine.totalram + machine.totalswap) * machine.mem_unit;
  std::ifstream groups("/proc/self/cgroup");
  for (std::string line; std::getline(groups, line);) {
    const bool first_version = line.find(":memory:") != line.npos;
    if (!first_version && !line.starts_with("0::")) continue;
    for (std::string group = line.substr(line.find('/')) + '/'; !group.empty();) {
      group.resize(group.rfind('/'));
      std::ifstream file(first_version ? "/sys/fs/cgroup/memory" + group + "/memory.limit_in_bytes"
                                       : "/sys/fs/cgroup" + group + "/memory.max");
      if (Index limit; file >> limit) least = min(least, limit);
    }
  }
  return least;
}

std::atomic<Index> in_use = 0, limit = -1;

}  // namespace

void limit_host_memory(Index more_bytes) { limit = more_bytes < 0 ? -1 : in_use + more_bytes; }

std::shared_ptr<void> allocate_host(Index bytes, bool zeroed) {
  constexpr Index kHugePage = 2 << 20;
  static const Index kCapacity = capacity();
  const Index most = limit < 0 ? kCapacity : min(limit.load(), kCapacity);
  const Index alignment = bytes >= kHugePage ? kHugePage : 64;
  // calloc leaves large blocks untouched, so memory that is never used costs nothing.
  void* const memory = in_use + bytes > most ? nullptr
                       : zeroed              ? std::calloc(bytes + alignment, 1)
                                             : std::malloc(bytes + alignment);
  if (!memory) {
    throw OutOfMemory(text("out of memory on the host: could not allocate ", mebibytes(bytes),
                           " with ", mebibytes(in_use), " of ", mebibytes(most), " in use"));
  }
  in_use += bytes;
  const std::shared_ptr<void> block(memory,
                                    [bytes](void* held) { std::free(held), in_use -= bytes; });
  void* const start =
      reinterpret_cast<void*>(round_up(reinterpret_cast<std::intptr_t>(memory), alignment));
  if (alignment == kHugePage) madvise(start, bytes, MADV_HUGEPAGE);
  return {block, start};
}

}  // namespace caffe
