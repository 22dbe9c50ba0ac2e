#include "caffe/kernel/convolution.hpp"

namespace caffe {

// Adds up a backend's partial sums into the weight blob's own layout.
struct FoldWeightGradient {
  CAFFE_KERNEL;
  Convolution shape;
  PartialSums layout;
  const float* partials;
  Accumulator gradient;

  // One call serves the four weight channels from 4 * quad.
  template <class Team>
  CAFFE_INLINE void operator()(Index output, Index quad, Index tap, Team team) const {
    const Filter& filter = shape.filter;
    const Index per_group = filter.quaternion ? shape.outputs / 4 : shape.outputs;
    const Index group = shape.groups == 1 ? 0 : quotient(output, per_group);
    const Index column = (output - group * per_group) * (filter.quaternion ? 4 : 1);
    Quad total{};
    for (Index part = team.rank; part < layout.parts; part += team.size) {
      total =
          total + term(partials + layout.offset(part, group, tap * layout.inputs, column), quad);
    }
    CAFFE_UNROLL
    for (int i = 0; i < 4; ++i) {
      const float sum = team.sum(total.lanes[i]);
      if (team.rank == 0 && 4 * quad + i < filter.channels) {
        gradient.add(filter.offset(output, 4 * quad + i, tap), filter.sign(i) * sum);
      }
    }
  }

  // `rows` points at the output's column in the tap's first row.
  CAFFE_INLINE Quad term(const float* rows, Index quad) const {
    if (layout.algebra == Algebra::kQuaternion) return Quad::load(rows + quad * layout.columns);
    Quad total{};
    CAFFE_UNROLL
    for (int right = 0; right < 4; ++right) {
      const Index input =
          (4 * quad + right - shape.filter.first_channel) * shape.filter.channel_step;
      if (input < 0 || input >= shape.inputs) continue;
      const float* const row = rows + input * layout.columns;
      if (!shape.filter.quaternion) {
        total.lanes[right] = *row;
        continue;
      }
      const Quad expanded = Quad::load(row);
      CAFFE_UNROLL
      for (int left = 0; left < 4; ++left) {
        total.lanes[left] += hamilton_sign(left, right) * expanded.lanes[left ^ right];
      }
    }
    return total;
  }
};

// The same for real weights whose blob has a row for each output, by transposing squares.
struct FoldRows {
  CAFFE_KERNEL;
  static constexpr int kOutputs = 16;  // in a call, to use whole cache lines
  PartialSums layout;
  Index outputs;
  const int* rows;  // of the partial sums, for each element of a blob's row
  const float* partials;
  Tensor<float> gradient;
  bool overwrite;

  template <int L>
  CAFFE_INLINE void at(Index group, Index block, Index, Index k) const {
    if constexpr (L > 4) {
      if (kOutputs * (block + 1) > outputs)
        return each_pack<4>(L, [&]<int>(Index i) { at<4>(group, block, 0, k + i); });
    }
    for (Index first = kOutputs * block; first < min(kOutputs * (block + 1), outputs); first += L) {
      Array<Pack<L>, L> square{};
      for (Index part = 0; part < layout.parts; ++part) {
        CAFFE_UNROLL
        for (int i = 0; i < L; ++i)
          square[i] =
              square[i] + Pack<L>::load(partials + layout.offset(part, group, rows[k + i], first));
      }
      transpose(square);
      CAFFE_UNROLL
      for (int i = 0; i < L; ++i) {
        if (first + i >= outputs) continue;
        gradient.store(group, first + i, k,
                       overwrite ? square[i] : square[i] + gradient.load<L>(group, first + i, k));
      }
    }
  }
};

struct FoldBiasGradient {
  CAFFE_KERNEL;
  PartialSums layout;
  Index outputs;
  const float* partials;
  Accumulator gradient;

  template <class Team>
  CAFFE_INLINE void operator()(Index, Index group, Index output, Team team) const {
    float total = 0;
    for (Index part = team.rank; part < layout.parts; part += team.size) {
      total += partials[layout.offset(part, group, layout.rows - 1, output)];
    }
    total = team.sum(total);
    if (team.rank == 0) gradient.add(group * outputs + output, total);
  }
};

}  // namespace caffe

#ifndef CAFFE_DEVICE_CODE

#include <optional>

#include "backend/cpu/quaternion_matrices.hpp"
#include "caffe/channelwise.hpp"
#include "caffe/ops/convolve.hpp"
#include "ops/depthwise.hpp"

namespace caffe {
namespace {

// FoldWeightGradient for a CPU's quaternion sums. A call takes a cache line of each of their rows.
struct FoldQuaternions {
  static constexpr Index kOutputs = 4;
  Filter filter;
  PartialSums layout;
  Index outputs, taps;  // quaternions in a group
  const float* partials;
  Accumulator gradient;

  CAFFE_INLINE void operator()(Index, Index group, Index block) const {
    const Index first = block * kOutputs, count = min(kOutputs, outputs - first);
    const Quad signs = Quad::repeat(1, filter.sign(1), filter.sign(2), filter.sign(3));
    const Index part_stride = layout.offset(1, 0, 0, 0);
    for (Index quad = 0; quad < layout.inputs; ++quad) {
      for (Index tap = 0; tap < taps; ++tap) {
        const float* sums =
            partials + layout.offset(0, group, tap * layout.inputs + quad, 4 * first);
        Index at = filter.offset(group * outputs + first, 4 * quad, tap);
        for (Index i = 0; i < count; ++i, sums += 4, at += filter.output_stride) {
          Quad total = Quad::load(sums);
          for (Index part = 1; part < layout.parts; ++part)
            total = total + Quad::load(sums + part * part_stride);
          total = total * signs;
          if (filter.channel_stride == 1 && gradient.overwrite) {
            total.store(gradient.data + at);
            continue;
          }
          CAFFE_UNROLL
          for (int c = 0; c < 4; ++c) gradient.add(at + c * filter.channel_stride, total.lanes[c]);
        }
      }
    }
  }
};

// A pointwise product of whole quaternions between dense, channels-last tensors, if the CPU's
// kernels for matrices suit it.
std::optional<cpu::QuaternionRows> as_matrices(const Recorder& recorder, const Convolution& shape,
                                               Input source, Input target) {
  const Index pixels = shape.window.targets();
  const cpu::QuaternionRows rows{shape.items * pixels, shape.groups, shape.inputs / 4,
                                 shape.outputs / 4};
  bool suits = shape.has_whole_quaternions() && !shape.filter.conjugated &&
               shape.window.taps() == 1 && shape.filter.channel_stride == 1 &&
               shape.filter.output_stride == shape.inputs &&
               cpu::suits_planes(*recorder.backend(), rows);
  for (const Axis& axis : shape.window.axes.items) suits &= axis.stride == 1 && axis.pad == 0;
  for (const Input& side : {source, target})
    suits &= side.channel_stride == 1 && side.item_stride == pixels * side.channels;
  return suits ? std::optional(rows) : std::nullopt;
}

void correlate(Recorder& recorder, const Correlation& product) {
  const Epilogue& to = product.target;
  const auto rows = as_matrices(recorder, product.shape, product.source, to.tensor.readonly());
  if (rows && to.rectifier.kind == Rectifier::kNone && !to.addend.data && !product.affine.scale &&
      !product.affine.slopes) {
    return cpu::record_plane_product(recorder, *rows, product.shape.window.transposed,
                                     product.source.data, product.weights, product.affine.bias,
                                     to.tensor.data);
  }
  is_depthwise(product.shape) ? correlate_depthwise(recorder, product)
                              : recorder.backend()->correlate(recorder, product);
}

void record_bias_gradient(Recorder& recorder, Index items, Index pixels, Input gradient,
                          float* bias) {
  sum_channels(recorder, items, {gradient.channels, pixels}, 1, Elements{gradient},
               AddToGradient{recorder.accumulator(bias)});
}

// The matrix product gives the bias's gradient too, if `bias` is its output side's.
void record_weight_gradient(Recorder& recorder, const WeightGradient& product, float* weights,
                            float* bias) {
  const Convolution& shape = product.shape;
  if (const auto rows = as_matrices(recorder, shape, product.input, product.output_gradient)) {
    cpu::record_plane_weight_gradient(recorder, *rows, product.input.data,
                                      product.output_gradient.data, recorder.accumulator(weights));
    if (bias)
      record_bias_gradient(recorder, shape.items, shape.window.targets(), product.output_gradient,
                           bias);
    return;
  }
  const auto [layout, partials, has_bias] = recorder.backend()->weight_gradient(recorder, product);
  const Index outputs = shape.groups * shape.outputs / (shape.filter.quaternion ? 4 : 1);
  const Accumulator gradient = recorder.accumulator(weights);
  // Unless there are many weights and few parts, a GPU needs the other form's many threads.
  const bool is_large = layout.parts <= 4 && layout.count() >= layout.parts << 19;
  if (shape.has_real_rows() && (is_large || !recorder.backend()->is_gpu())) {
    const Index taps = shape.window.taps(), length = shape.inputs * taps;
    std::vector<int> rows(round_up(length, 4));
    for (Index k = 0; k < length; ++k) rows[k] = int(k % taps * shape.inputs + k / taps);
    const Tensor<float> blob{gradient.data, length, shape.outputs * length, 1, length};
    recorder.map_channels({shape.groups, ceil_div(shape.outputs, FoldRows::kOutputs), 1, length},
                          blob,
                          FoldRows{layout, shape.outputs, recorder.constant(rows), partials, blob,
                                   gradient.overwrite},
                          4 * layout.parts);
  } else if (layout.algebra == Algebra::kQuaternion && !recorder.backend()->is_gpu()) {
    const Index each = shape.outputs / 4, taps = shape.window.taps();
    recorder.map(Extent{1, shape.groups, ceil_div(each, FoldQuaternions::kOutputs)},
                 FoldQuaternions{shape.filter, layout, each, taps, partials, gradient}, 1,
                 16 * layout.inputs * taps * layout.parts);
  } else {
    recorder.map(Extent{outputs, ceil_div(shape.filter.channels, 4), shape.window.taps()},
                 FoldWeightGradient{shape, layout, partials, gradient}, ceil_div(layout.parts, 4),
                 8 * layout.parts);
  }
  if (!bias) return;
  if (!has_bias)
    return record_bias_gradient(recorder, shape.items, shape.window.targets(),
                                product.output_gradient, bias);
  recorder.map(Extent{1, shape.groups, shape.outputs},
               FoldBiasGradient{layout, shape.outputs, partials, recorder.accumulator(bias)},
               ceil_div(layout.parts, 4));
}

}  // namespace

std::string packing_key(const Correlation& product) {
  const Convolution& shape = product.shape;
  const Filter& filter = shape.filter;
  return text(product.weights,
              Shape{shape.window.transposed, shape.groups, shape.inputs, shape.outputs,
                    shape.window.taps(), filter.quaternion, filter.output_stride,
                    filter.channel_stride, filter.first_channel, filter.conjugated});
}

Convolve dense(Index rows, Index inputs, Index outputs) {
  return {{rows, 1, inputs, outputs, {}, {false, inputs, inputs, 1}}, true};
}

OperatorTraits Convolve::operator_traits() const {
  const bool quads_are_quaternions =
      shape.groups == 1 || is_depthwise(shape) || (shape.inputs % 4 == 0 && shape.outputs % 4 == 0);
  return {.any_layout = channels_on_axis_1,
          .absorbs_rectifiers = channels_on_axis_1 && quads_are_quaternions,
          .by_item = only_infers};
}

void Convolve::forward(Recorder& recorder, const Ports& ports) const {
  forward(recorder, ports, {ports.param.size() > 1u + has_slopes ? ports.param[1].data : nullptr});
}

void Convolve::forward(Recorder& recorder, const Ports& ports, ChannelAffine affine) const {
  if (shape.items == 0) return;
  Convolution own = shape;
  if (only_infers) own.items = ports.top[0].shape[0];
  if (has_slopes) affine.slopes = ports.param.back().data;
  for (size_t i = 0; i < ports.bottom.size(); ++i) {
    correlate(recorder, {own, ports.bottom[i].read_data(input()), ports.param[0].data, affine,
                         ports.top[i].write_data(output()), only_infers});
  }
}

void Convolve::backward(Recorder& recorder, const Ports& ports) const {
  if (shape.items == 0) return;
  const Port& weights = ports.param[0];
  Convolution reversed = shape;
  reversed.window.transposed = !shape.window.transposed;
  for (size_t i = 0; i < ports.bottom.size(); ++i) {
    const Port& bottom = ports.bottom[i];
    const Input data = bottom.read_data(input()), gradient = ports.top[i].read_diff(output());
    if (bottom.wants_gradient) {
      correlate(recorder, {reversed, gradient, weights.data, {}, bottom.write_diff(input())});
    }

    float* bias =
        ports.param.size() > 1 && ports.param[1].wants_gradient ? ports.param[1].diff : nullptr;
    if (bias && (!weights.wants_gradient || shape.window.transposed || is_depthwise(shape))) {
      record_bias_gradient(recorder, shape.items, output().pixels, gradient, bias);
      bias = nullptr;
    }
    if (!weights.wants_gradient) continue;
    const WeightGradient product = shape.window.transposed
                                       ? WeightGradient{reversed, gradient, data}
                                       : WeightGradient{shape, data, gradient};
    is_depthwise(shape) ? depthwise_weight_gradient(recorder, product, weights.diff)
                        : record_weight_gradient(recorder, product, weights.diff, bias);
  }
}

}  // namespace caffe

#endif
