// A window as tables of offsets, which take care of stride, dilation and layout and leave out all
// padding.
#pragma once

#include "caffe/kernel/window.hpp"

#ifndef CAFFE_DEVICE_CODE
#include <vector>
#endif

namespace caffe {

// One product of a sum: an offset from the target's own, and a row of the weights.
struct Term {
  Int64 offset, row;
};

struct Target {
  Int64 offset, pixel;
};

// Target pixels that are connected through the same taps.
struct PixelClass {
  Int64 first_target, targets, first_term, terms;
};

#ifndef CAFFE_DEVICE_CODE

struct WindowTables {
  std::vector<PixelClass> classes;
  std::vector<Target> targets;
  std::vector<Term> terms;
};

// The weights have a row for each tap and channel. The strides are the source's.
WindowTables tabulate(const Window& window, Index channels, Index channel_stride,
                      Index pixel_stride);

#endif

}  // namespace caffe
