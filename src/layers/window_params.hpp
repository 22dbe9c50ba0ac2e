#pragma once

#include "caffe/layer.hpp"

namespace caffe {

// A size for each of `axes` spatial axes, from a field such as `pad` or from `pad_h` and `pad_w`.
// Without `fallback` the size is required.
inline Shape spatial_sizes(const Params& params, const std::string& field, const std::string& stem,
                           int axes, Index fallback = -1) {
  Shape sizes = params.integers(field);
  const std::string height = stem + "_h", width = stem + "_w";
  if (params.has(height) || params.has(width)) {
    require(axes == 2, height, " and ", width, " need a bottom with 2 spatial axes, not ", axes);
    require(sizes.empty(), "give ", field, " or ", height, " and ", width, ", not both");
    require(fallback == 0 || (params.has(height) && params.has(width)), "give both ", height,
            " and ", width);
    sizes = {params.integer(height), params.integer(width)};
  }
  require(!sizes.empty() || fallback >= 0, field, " is missing");
  if (sizes.size() <= 1) sizes.assign(axes, sizes.empty() ? fallback : Index(sizes[0]));
  require(sizes.axes() == axes, "there are ", sizes.size(), ' ', field, " values for ", axes,
          " spatial axes");
  for (const Index size : sizes) require(size > 0 || fallback == 0, field, " must be positive");
  return sizes;
}

}  // namespace caffe
