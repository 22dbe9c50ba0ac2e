#pragma once

#include <cstddef>
#include <functional>
#include <string>
#include <typeinfo>
#include <vector>

#include "caffe/detail/cpu_loops.hpp"
#include "caffe/detail/slot.hpp"

namespace caffe {

// A pointer field of a step's functor.
struct Access {
  int slot;      // its number in the recording
  Index offset;  // in bytes, from the start of the slot
  Index field;   // in bytes, from the start of the functor
  bool writes;
};

struct CpuLaunch {
  cpu::Task task = nullptr;
  Index units = 0;
  Index work = 0;            // roughly the cycles for all units, to decide how finely to split them
  std::string variant = {};  // see Kernel
};

struct GpuLaunch {
  std::string entry;  // a device function of (functor, block index)
  Index blocks = 0;
  Index shared_bytes = 0;
  int registers = 0;         // how many a thread needs, if that limits occupancy
  bool alone = false;        // if its memory would slow the other steps of a launch
  std::string variant = {};  // see Kernel
};

// What a step runs, in words: for the self-check, its reports and the tests.
struct Kernel {
  std::string step;
  std::string name;                // the functor's type, then the variant that the backend chose
  std::vector<std::string> files;  // that define it; known only for a GPU
};

// One parallel loop: the unit that the plan prunes, orders and hands to a backend.
struct Step {
  std::string name;
  const std::type_info* type;
  std::vector<std::byte> functor;
  std::vector<Access> accesses;
  std::vector<Int64> fields;  // the bits of all but its pointers
  CpuLaunch cpu;
  GpuLaunch gpu;
  // For a GPU, the functor as C++ source with an @ for each access and a # for each argument, and
  // the files it needs.
  std::string expression;
  std::vector<Int64> arguments;
  std::vector<std::string> sources;
  bool needs_wide_index = false, any_size = false;
  // Set for a host step, which no backend sees. It is called with the address of its one access.
  std::function<void(float*)> on_host;

  Kernel kernel() const;
  void* address(const Access& access) const;
  void bind(const Access& access, void* slot_address);
};

struct Recording {
  std::vector<SlotPtr> slots;
  std::vector<Step> steps;
};

// Steps that do not depend on each other.
using Stage = std::vector<Step>;

std::vector<Kernel> kernels_of(const std::vector<Stage>& stages);

}  // namespace caffe
