#include "caffe/device/convolution.hpp"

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
        gradient.add(filter.offset(output, 4 * quad + i, tap), sum);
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

#include "caffe/ops/convolve.hpp"

namespace caffe {
namespace {

void record_parameter_gradients(Recorder& recorder, const WeightGradient& product,
                                const std::vector<Port>& params) {
  const bool weights_learn = params[0].wants_gradient;
  const bool bias_learns = params.size() > 1 && params[1].wants_gradient;
  if (!weights_learn && !bias_learns) return;
  const Convolution& shape = product.shape;
  const auto [layout, partials] = recorder.backend()->weight_gradient(recorder, product);
  if (weights_learn) {
    const Index outputs = shape.groups * shape.outputs / (shape.filter.quaternion ? 4 : 1);
    recorder.map(Extent{outputs, ceil_div(shape.filter.channels, 4), shape.window.taps()},
                 FoldWeightGradient{shape, layout, partials, recorder.accumulator(params[0].diff)},
                 ceil_div(layout.parts, 4), 8 * layout.parts);
  }
  if (bias_learns) {
    recorder.map(
        Extent{1, shape.groups, shape.outputs},
        FoldBiasGradient{layout, shape.outputs, partials, recorder.accumulator(params[1].diff)},
        ceil_div(layout.parts, 4));
  }
}

}  // namespace

OperatorTraits Convolve::operator_traits() const {
  const bool quads_are_quaternions =
      shape.groups == 1 || (shape.inputs % 4 == 0 && shape.outputs % 4 == 0);
  return {.any_layout = channels_on_axis_1,
          .absorbs_rectifiers = channels_on_axis_1 && quads_are_quaternions};
}

void Convolve::forward(Recorder& recorder, const Ports& ports) const {
  if (shape.items == 0) return;
  const float* const bias = ports.param.size() > 1 ? ports.param[1].data : nullptr;
  for (size_t i = 0; i < ports.bottom.size(); ++i) {
    recorder.backend()->correlate(
        recorder, {shape, ports.bottom[i].read_data(input()), ports.param[0].data, bias,
                   ports.top[i].write_data(output())});
  }
}

void Convolve::backward(Recorder& recorder, const Ports& ports) const {
  if (shape.items == 0) return;
  Convolution transposed = shape;
  transposed.window.transposed = true;
  for (size_t i = 0; i < ports.bottom.size(); ++i) {
    const Port& bottom = ports.bottom[i];
    const Input gradient = ports.top[i].read_diff(output());
    if (bottom.wants_gradient) {
      recorder.backend()->correlate(recorder, {transposed, gradient, ports.param[0].data, nullptr,
                                               bottom.write_diff(input())});
    }
    record_parameter_gradients(recorder, {shape, bottom.read_data(input()), gradient}, ports.param);
  }
}

}  // namespace caffe

#endif
