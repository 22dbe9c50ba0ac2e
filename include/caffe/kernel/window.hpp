// Index arithmetic of sliding windows, shared by convolution and pooling on both devices.
#pragma once

#include "caffe/kernel/portable.hpp"

namespace caffe {

struct Range {
  Index first, count, step;
  CAFFE_INLINE Role role_of(int field) const { return field == 1 ? Role::kSize : Role::kFixed; }
};

// Epilogue o reads input o * stride - pad + tap * dilation.
struct Axis {
  Index input = 1, output = 1, kernel = 1, stride = 1, pad = 0, dilation = 1;

  CAFFE_INLINE bool is_one_window() const { return output == 1 && kernel == input && pad == 0; }
  CAFFE_INLINE Role role_of(int field) const {
    return field < 2 && !is_one_window() ? Role::kSize : Role::kFixed;
  }

  // The inputs under an output's undilated window.
  CAFFE_INLINE Range inputs_of(Index o) const {
    const Index start = o * stride - pad, first = max(start, 0);
    return {first, max(min(start + kernel, input) - first, 0), 1};
  }

  // The outputs whose undilated windows cover an input.
  CAFFE_INLINE Range outputs_of(Index i) const {
    const Index first = quotient(max(i + pad - kernel + stride, 0), stride);
    return {first, max(min(quotient(i + pad, stride) + 1, output) - first, 0), 1};
  }

  // Includes every tap that connects a position to the other side, and no other if undilated.
  CAFFE_INLINE Range taps_of(Index position, bool transposed) const {
    if (dilation > 1) return {0, kernel, 1};
    if (!transposed) {
      const Range inputs = inputs_of(position);
      return {inputs.first - (position * stride - pad), inputs.count, 1};
    }
    const Range outputs = outputs_of(position);
    return {position + pad - (outputs.first + outputs.count - 1) * stride, outputs.count, stride};
  }
};

inline constexpr int kSpatialAxes = 3;
using Coordinates = Array<Index, kSpatialAxes>;

// Not a loop, because an index that is a variable hides all of a functor's constants from NVRTC
// until late, and it then takes twice as long.
template <class Visit>
CAFFE_INLINE void each_axis(Visit visit) {
  visit(0), visit(1), visit(2);
}

// A window over depth, height and width, seen from the side that is being computed: the outputs,
// or the inputs if `transposed`. Unused axes have size 1.
//
// The source pixel that a target reads through a tap is origin(target).pixel + shift(tap).pixel.
// Kernels rely on that sum to keep index arithmetic out of their inner loops.
struct Window {
  Array<Axis, kSpatialAxes> axes = {};
  bool transposed = false;

  struct Part {
    Coordinates at, phase;
    Index pixel;
  };

  CAFFE_INLINE Index source_size(int a) const {
    return transposed ? axes[a].output : axes[a].input;
  }
  CAFFE_INLINE Index target_size(int a) const {
    return transposed ? axes[a].input : axes[a].output;
  }
  CAFFE_INLINE Index sources() const { return source_size(0) * source_size(1) * source_size(2); }
  CAFFE_INLINE Index targets() const { return target_size(0) * target_size(1) * target_size(2); }
  CAFFE_INLINE Index taps() const { return axes[0].kernel * axes[1].kernel * axes[2].kernel; }

  // `flat` must be less than depth x height x width.
  static CAFFE_INLINE Coordinates unflatten(Index flat, Index depth, Index height, Index width) {
    const Index row = depth * height == 1 ? 0 : quotient(flat, width);
    const Index plane = depth == 1 ? 0 : quotient(row, height);
    return {plane, row - plane * height, flat - row * width};
  }
  CAFFE_INLINE Coordinates target_at(Index flat) const {
    return unflatten(flat, target_size(0), target_size(1), target_size(2));
  }
  CAFFE_INLINE Coordinates tap_at(Index flat) const {
    return unflatten(flat, axes[0].kernel, axes[1].kernel, axes[2].kernel);
  }
  CAFFE_INLINE Index tap_index(Coordinates tap) const {
    return (tap[0] * axes[1].kernel + tap[1]) * axes[2].kernel + tap[2];
  }

  CAFFE_INLINE Part origin(Coordinates target) const {
    Part part{};
    each_axis([&](int a) CAFFE_INLINE_LAMBDA {
      const Axis& axis = axes[a];
      part.at[a] = transposed ? quotient(target[a] + axis.pad, axis.stride)
                              : target[a] * axis.stride - axis.pad;
      part.phase[a] = transposed ? modulo(target[a] + axis.pad, axis.stride) : 0;
      part.pixel = part.pixel * source_size(a) + part.at[a];
    });
    return part;
  }

  CAFFE_INLINE Part shift(Coordinates tap) const {
    Part part{};
    each_axis([&](int a) CAFFE_INLINE_LAMBDA {
      const Index distance = tap[a] * axes[a].dilation;
      part.at[a] = transposed ? -quotient(distance, axes[a].stride) : distance;
      part.phase[a] = transposed ? modulo(distance, axes[a].stride) : 0;
      part.pixel = part.pixel * source_size(a) + part.at[a];
    });
    return part;
  }

  // Whether the sum of an origin and a shift is a real source pixel along one axis.
  CAFFE_INLINE bool connects(const Part& origin, const Part& shift, int a) const {
    if (!transposed && axes[a].pad == 0) return true;
    const Index at = origin.at[a] + shift.at[a];
    return origin.phase[a] == shift.phase[a] && at >= 0 && at < source_size(a);
  }

  CAFFE_INLINE bool connects(const Part& origin, const Part& shift) const {
    return connects(origin, shift, 0) && connects(origin, shift, 1) && connects(origin, shift, 2);
  }
};

}  // namespace caffe
