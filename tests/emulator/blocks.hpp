#pragma once

#include <functional>

#include "emulator.hpp"

namespace emulator {

inline constexpr int kThreads = 256;
inline constexpr unsigned char kPoison = 0xff;  // NaN as a float, and -1 as an integer

// One launch. Call it from one thread at a time.
Fault run_blocks(std::function<void()> kernel, unsigned blocks, unsigned shared_bytes);

}  // namespace emulator
