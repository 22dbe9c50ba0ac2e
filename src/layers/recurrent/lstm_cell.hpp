#pragma once

#include "caffe/neuron.hpp"

namespace caffe {

// One step of an LSTM for (items, width) cells. The gates come in the order i, f, o, g, before
// their activations.
struct LstmInputs {
  Index width;
  const float *previous_cells, *gates, *continues;

  struct Cell {
    float input, forget, output, candidate;  // forget is without the factor for a new sequence
    float value;
  };

  CAFFE_INLINE Cell at(Index item, Index i) const {
    const float* const own = gates + 4 * item * width + i;
    Cell cell{sigmoid(own[0]), sigmoid(own[width]), sigmoid(own[2 * width]),
              hyperbolic_tangent(own[3 * width]), 0};
    cell.value = continues[item] * cell.forget * previous_cells[item * width + i] +
                 cell.input * cell.candidate;
    return cell;
  }
};

struct LstmStep {
  CAFFE_KERNEL;
  LstmInputs inputs;
  float *cells, *hidden;

  CAFFE_INLINE void operator()(Index, Index item, Index i) const {
    const LstmInputs::Cell cell = inputs.at(item, i);
    cells[item * inputs.width + i] = cell.value;
    hidden[item * inputs.width + i] = cell.output * hyperbolic_tangent(cell.value);
  }
};

struct LstmStepGradient {
  CAFFE_KERNEL;
  LstmInputs inputs;
  const float *cell_gradient, *hidden_gradient;
  float *previous_gradient, *gate_gradient;

  CAFFE_INLINE void operator()(Index, Index item, Index i) const {
    const Index width = inputs.width, at = item * width + i;
    const auto [input, forget, output, candidate, value] = inputs.at(item, i);
    const float squashed = hyperbolic_tangent(value), from_hidden = hidden_gradient[at];
    const float total = cell_gradient[at] + from_hidden * output * (1 - squashed * squashed);
    const float kept = total * inputs.continues[item] * forget;
    float* const own = gate_gradient + 4 * item * width + i;
    own[0] = total * candidate * input * (1 - input);
    own[width] = kept * inputs.previous_cells[at] * (1 - forget);
    own[2 * width] = from_hidden * squashed * output * (1 - output);
    own[3 * width] = total * input * (1 - candidate * candidate);
    previous_gradient[at] = kept;
  }
};

inline constexpr Index kLstmCycles = 32;

}  // namespace caffe
