#pragma once

#include "caffe/step.hpp"

namespace caffe::cuda {

inline constexpr const char* kEntryPoint = "wave";

// One kernel launch. Its source holds every shape as a constant and takes only addresses.
struct Launch {
  std::string source;
  std::vector<void*> arguments;
  Index blocks = 0, shared_bytes = 0;
};

// The steps of a wave share a launch, each taking its own range of blocks. The whole program is
// then a straight line of launches, which a GPU runs with the least delay.
std::vector<Launch> generate_launches(const std::vector<Wave>& waves);

}  // namespace caffe::cuda
