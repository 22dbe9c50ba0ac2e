#pragma once

#include "caffe/detail/backend.hpp"

namespace caffe::cuda {

inline constexpr const char* kEntryPoint = "stage";

// One kernel launch. Its source holds the shapes as constants, unless it takes any size.
struct Launch {
  std::string source;
  std::vector<Int64> arguments;
  Index blocks = 0, shared_bytes = 0;
};

// The steps of a stage share a launch, each taking its own range of blocks. The whole program is
// then a straight line of launches, which a GPU runs with the least delay.
std::vector<Launch> generate_launches(const std::vector<Stage>& stages, const GpuProperties& gpu);

}  // namespace caffe::cuda
