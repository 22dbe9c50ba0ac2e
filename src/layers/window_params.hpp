#pragma once

#include "caffe/layer.hpp"

namespace caffe {

inline void require_window_size(const std::string& field, Index size, bool may_be_zero) {
  require(size > 0 || may_be_zero, field, " must be positive");
  require(size <= 1 << 24, field, ' ', size, " is over the limit of 2^24");
}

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
  for (const Index size : sizes) require_window_size(field, size, fallback == 0);
  return sizes;
}

// The window of a ConvolutionParameter, not yet fitted to an input.
inline Window read_window(const Params& params, int axes) {
  require(axes <= kSpatialAxes, "at most 3 axes may follow the channels, not ", axes);
  const Shape kernel = spatial_sizes(params, "kernel_size", "kernel", axes);
  const Shape stride = spatial_sizes(params, "stride", "stride", axes, 1);
  const Shape pad = spatial_sizes(params, "pad", "pad", axes, 0);
  const Shape dilation = spatial_sizes(params, "dilation", "dilation", axes, 1);
  Window window;
  for (int a = 0; a < axes; ++a) {
    window.axes[kSpatialAxes - axes + a] = {0, 0, kernel[a], stride[a], pad[a], dilation[a]};
  }
  return window;
}

// Sets the window's sizes from those of its source side, and returns those of its target side.
// A transposed window's target may have an `output_padding` for each axis.
inline Shape fit_window(Window& window, const Shape& source, const Shape& output_padding = {}) {
  Shape target;
  for (int a = 0; a < source.axes(); ++a) {
    Axis& axis = window.axes[kSpatialAxes - source.axes() + a];
    const Index reach = (axis.kernel - 1) * axis.dilation + 1;
    axis.input =
        window.transposed ? (source[a] - 1) * axis.stride + reach - 2 * axis.pad : source[a];
    if (!output_padding.empty()) axis.input += output_padding[a];
    require(source[a] > 0 && axis.input > 0, "a bottom of size ", source, " leaves no pixels");
    require(reach <= axis.input + 2 * axis.pad, "the kernel spans ", reach,
            " pixels, more than the bottom, of size ", source, ", has with its padding");
    axis.output =
        window.transposed ? source[a] : (axis.input + 2 * axis.pad - reach) / axis.stride + 1;
    target.push_back(window.transposed ? axis.input : axis.output);
  }
  return target;
}

}  // namespace caffe
