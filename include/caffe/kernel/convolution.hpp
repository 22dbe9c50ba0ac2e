// The three matrix products of a convolution, as both backends see them. A fully connected layer
// is a convolution whose window covers its input.
#pragma once

#include "caffe/kernel/tensor.hpp"
#include "caffe/kernel/window.hpp"

namespace caffe {

// How a product multiplies. Quaternion weights can use either: as reals they are expanded to the
// 4 x 4 matrix of left multiplication.
enum class Algebra { kReal, kQuaternion };

CAFFE_INLINE const char* name_of(Algebra algebra) {
  return algebra == Algebra::kReal ? "real" : "quaternion";
}

// The layout of a weight blob.
struct Filter {
  bool quaternion = false;
  Index channels = 0;  // reals, in one group
  Index output_stride = 0, channel_stride = 0, tap_stride = 1;
  // Input channel c stands for weight channel first_channel + c * channel_step. An input whose
  // other components are known to be zero has fewer channels than the weights.
  Index first_channel = 0, channel_step = 1;
  bool conjugated = false;  // the blob holds the conjugates of the quaternions

  CAFFE_INLINE Role role_of(int) const { return Role::kFixed; }

  CAFFE_INLINE float sign(int component) const { return conjugated && component > 0 ? -1.f : 1.f; }

  CAFFE_INLINE Index offset(Index output, Index channel, Index tap) const {
    return output * output_stride + channel * channel_stride + tap * tap_stride;
  }

  // The factor between a real input channel and a real output channel.
  CAFFE_INLINE float real(const float* weights, Index output, Index input, Index tap) const {
    const Index channel = first_channel + input * channel_step;
    if (!quaternion) return weights[offset(output, channel, tap)];
    const int right = channel & 3, left = (output & 3) ^ right;
    return sign(left) * hamilton_sign(left, right) *
           weights[offset(output >> 2, channel - right + left, tap)];
  }

  CAFFE_INLINE Quad whole(const float* weights, Index output, Index input, Index tap) const {
    const float* w = weights + offset(output, 4 * input, tap);
    const Quad q =
        Quad::repeat(w[0], w[channel_stride], w[2 * channel_stride], w[3 * channel_stride]);
    return conjugated ? conjugate(q) : q;
  }
};

struct Convolution {
  Index items = 0, groups = 1;
  Index inputs = 0, outputs = 0;  // real channels in one group
  Window window;
  Filter filter;

  CAFFE_INLINE Role role_of(int field) const {
    return field == 0 || field == 4 ? Role::kSize : Role::kFixed;
  }

  // Seen from the side being computed: window.transposed turns the forward product into the
  // input gradient.
  CAFFE_INLINE Index source_channels() const { return window.transposed ? outputs : inputs; }
  CAFFE_INLINE Index target_channels() const { return window.transposed ? inputs : outputs; }

  // With all that packing the weights needs, and nothing that a reshape changes.
  CAFFE_INLINE Convolution of_any_size() const {
    Convolution shape = *this;
    shape.items = 0;
    for (Axis& axis : shape.window.axes.items) axis.input = axis.output = 0;
    return shape;
  }

  CAFFE_INLINE bool has_whole_quaternions() const {
    return filter.quaternion && inputs == filter.channels;
  }

  // Whether the blob is a plain matrix of (outputs, inputs x taps).
  CAFFE_INLINE bool has_real_rows() const {
    return !filter.quaternion && inputs == filter.channels && filter.tap_stride == 1 &&
           filter.channel_stride == window.taps() && filter.output_stride == inputs * window.taps();
  }

  CAFFE_INLINE float real_weight(const float* weights, Index group, Index target, Index source,
                                 Index tap) const {
    return window.transposed ? filter.real(weights, group * outputs + source, target, tap)
                             : filter.real(weights, group * outputs + target, source, tap);
  }

  // The left factor between two quaternion channels (the study's equations 10 and 28).
  CAFFE_INLINE Quad quaternion_weight(const float* weights, Index group, Index target, Index source,
                                      Index tap) const {
    const Index first = group * (outputs / 4);
    return window.transposed ? conjugate(filter.whole(weights, first + source, target, tap))
                             : filter.whole(weights, first + target, source, tap);
  }
};

// What is done to a channel's sum. Any may be null, and a scale comes with a bias. Only real
// weights come with slopes.
struct ChannelAffine {
  const float *bias = nullptr, *scale = nullptr, *slopes = nullptr;

  template <int L>
  static CAFFE_INLINE Pack<L> of(const float* values, Index group, Index channels, Index c) {
    return Input{values + group * channels, channels, 0, 1, 0}.load<L>(0, 0, c);
  }

  // The scale, then the bias.
  template <int L>
  CAFFE_INLINE Array<Pack<L>, 2> at(Index group, Index channels, Index c) const {
    return {scale ? of<L>(scale, group, channels, c) : Pack<L>::all(1),
            bias ? of<L>(bias, group, channels, c) : Pack<L>::all(-0.f)};
  }

  template <int L>
  CAFFE_INLINE Pack<L> leak(Pack<L> x, Index group, Index channels, Index c) const {
    return slopes ? leaked(x, of<L>(slopes, group, channels, c)) : x;
  }

  template <int L>
  CAFFE_INLINE Pack<L> apply(Pack<L> sum, Index group, Index channels, Index c) const {
    const Array<Pack<L>, 2> terms = at<L>(group, channels, c);
    return leak(scale  ? sum * terms[0] + terms[1]
                : bias ? sum + terms[1]
                       : sum,
                group, channels, c);
  }
};

// target = bias + weights * source: the forward pass or the input gradient.
struct Correlation {
  Convolution shape;
  Input source;
  const float* weights;
  ChannelAffine affine;
  Epilogue target;
  bool only_infers = false;  // no gradient depends on it, and the weights rarely change

  template <int L>
  CAFFE_INLINE void finish(Index group, Index item, Index pixel, Index channel, Pack<L> sum) const {
    const Index channels = shape.target_channels();
    target.group(group, channels)
        .store(item, pixel, channel, affine.apply(sum, group, channels, channel));
  }
};

// Sums of output_gradient * conj(input) over items and pixels (the study's equations 26 and 27).
struct WeightGradient {
  Convolution shape;
  Input input, output_gradient;
};

// A weight gradient in the form that a backend leaves it: several partial sums of a matrix with a
// row for each tap and input channel, and a last row for the bias.
struct PartialSums {
  Algebra algebra;
  Index parts, groups;
  Index inputs;  // rows for one tap
  Index rows, columns;

  CAFFE_INLINE Role role_of(int) const { return Role::kFixed; }

  static CAFFE_INLINE PartialSums of(const Convolution& shape, Algebra algebra, Index parts) {
    const Index inputs = algebra == Algebra::kReal ? shape.inputs : shape.inputs / 4;
    return {algebra,
            parts,
            shape.groups,
            inputs,
            shape.window.taps() * inputs + 1,
            round_up(shape.outputs, 4)};
  }

  CAFFE_INLINE Index offset(Index part, Index group, Index row, Index column) const {
    return ((part * groups + group) * rows + row) * columns + column;
  }
  CAFFE_INLINE Index count() const { return offset(parts, 0, 0, 0); }
};

}  // namespace caffe
