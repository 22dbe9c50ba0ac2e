#pragma once

#include "caffe/layer.hpp"

namespace caffe {

// A repeated field of sizes or ratios.
inline std::vector<float> positive_values(const Params& params, const char* field) {
  std::vector<float> values;
  for (int i = 0; i < params.size(field); ++i) {
    values.push_back(params.real(field, i));
    require(values[i] > 0, field, " must be positive, not ", values[i]);
  }
  return values;
}

}  // namespace caffe
