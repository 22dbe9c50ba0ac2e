#pragma once

#include "core/relocatable.hpp"

namespace caffe {

// For any backend.
std::unique_ptr<Relocatable> compile_relocatable(const BackendPtr& backend,
                                                 std::vector<Stage> stages);

}  // namespace caffe
