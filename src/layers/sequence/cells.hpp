// What one step of a recurrent layer does after its products, to each component on its own. The
// gates are in PyTorch's order.
//
// advance  takes the gates' shares of the input and of the hidden state. It moves the state on, and
//          leaves in `saved` all that `retreat` needs.
// retreat  takes the gradient of the new state, and leaves in it that of the old state, apart from
//          what passes through the product. It returns the gradients of the two shares.
#pragma once

#include "caffe/kernel/pack.hpp"

namespace caffe {

// e^-|x|
template <int L>
CAFFE_INLINE Pack<L> decay(Pack<L> x) {
#ifdef CAFFE_DEVICE_CODE
  CAFFE_UNROLL
  for (int i = 0; i < L; ++i) x.lanes[i] = exp_of_negative(-fabsf(x.lanes[i]));
  return x;
#else
  return exp_of_negative(Pack<L>{} - magnitude(x));
#endif
}

template <int L>
CAFFE_INLINE Pack<L> one_minus(Pack<L> x) {
  return Pack<L>::all(1) - x;
}

template <int L>
CAFFE_INLINE Pack<L> sigmoid_of(Pack<L> x) {
  const Pack<L> small = decay(x);
  return where_negative(x, small, Pack<L>::all(1)) / (small + 1.f);
}

// The series keeps the relative precision near zero, and x - x passes a NaN on.
template <int L>
CAFFE_INLINE Pack<L> tanh_of(Pack<L> x) {
  const Pack<L> small = decay(x + x), square = x * x;
  const Pack<L> far = where_negative(x, small - 1.f, one_minus(small)) / (small + 1.f);
  const Pack<L> near = x + x * square * (square * (2.f / 15) - 1.f / 3);
  return where_negative(square - 0.01f, near, far) + (x - x);
}

template <int L>
struct CellState {
  Pack<L> hidden, cell;
};

template <int L, int Gates>
struct SavedStep {
  Array<Pack<L>, Gates> gates;  // `advance` finds the input's share here
  Pack<L> hidden, extra;  // the hidden state before the step, and a value of the cell's choice
};

template <int L, int Gates>
struct GateGradients {
  Array<Pack<L>, Gates> of_input, of_hidden;
};

struct RnnCell {
  static constexpr int kGates = 1, kStates = 1;
  static constexpr bool kSavesExtra = false, kSharesDiffer = false;
  bool rectifies;

  template <int L>
  CAFFE_INLINE void advance(SavedStep<L, 1>& saved, const Array<Pack<L>, 1>& recurrent,
                            CellState<L>& state) const {
    const Pack<L> total = saved.gates[0] + recurrent[0];
    state.hidden = saved.gates[0] =
        rectifies ? where_negative(total, total - total, total) : tanh_of(total);
  }

  template <int L>
  CAFFE_INLINE GateGradients<L, 1> retreat(const SavedStep<L, 1>& saved,
                                           CellState<L>& gradient) const {
    const Pack<L> y = saved.gates[0], none{};
    const Pack<L> total = rectifies ? where_negative(none - y, gradient.hidden, none)
                                    : gradient.hidden * one_minus(y * y);
    gradient.hidden = none;
    return {{total}, {total}};
  }
};

// It saves the cell before the step.
struct LstmCell {
  static constexpr int kGates = 4, kStates = 2;
  static constexpr bool kSavesExtra = true, kSharesDiffer = false;

  template <int L>
  static CAFFE_INLINE void advance(SavedStep<L, 4>& saved, const Array<Pack<L>, 4>& recurrent,
                                   CellState<L>& state) {
    auto& [admit, keep, candidate, show] = saved.gates.items;
    admit = sigmoid_of(admit + recurrent[0]);
    keep = sigmoid_of(keep + recurrent[1]);
    candidate = tanh_of(candidate + recurrent[2]);
    show = sigmoid_of(show + recurrent[3]);
    saved.extra = state.cell;
    state.cell = keep * state.cell + admit * candidate;
    state.hidden = show * tanh_of(state.cell);
  }

  template <int L>
  static CAFFE_INLINE GateGradients<L, 4> retreat(const SavedStep<L, 4>& saved,
                                                  CellState<L>& gradient) {
    const auto& [admit, keep, candidate, show] = saved.gates.items;
    const Pack<L> squashed = tanh_of(keep * saved.extra + admit * candidate);
    const Pack<L> shown = gradient.hidden * show;
    const Pack<L> total = gradient.cell + shown * one_minus(squashed * squashed);
    const Array<Pack<L>, 4> gates{
        total * admit * candidate * one_minus(admit), total * keep * saved.extra * one_minus(keep),
        total * admit * one_minus(candidate * candidate), shown * squashed * one_minus(show)};
    gradient = {Pack<L>{}, total * keep};
    return {gates, gates};
  }
};

// It saves the hidden state's share of the candidate, before the reset gate.
struct GruCell {
  static constexpr int kGates = 3, kStates = 1;
  static constexpr bool kSavesExtra = true, kSharesDiffer = true;

  template <int L>
  static CAFFE_INLINE void advance(SavedStep<L, 3>& saved, const Array<Pack<L>, 3>& recurrent,
                                   CellState<L>& state) {
    auto& [reset, keep, candidate] = saved.gates.items;
    reset = sigmoid_of(reset + recurrent[0]);
    keep = sigmoid_of(keep + recurrent[1]);
    candidate = tanh_of(candidate + reset * recurrent[2]);
    saved.extra = recurrent[2];
    state.hidden = candidate + keep * (state.hidden - candidate);
  }

  template <int L>
  static CAFFE_INLINE GateGradients<L, 3> retreat(const SavedStep<L, 3>& saved,
                                                  CellState<L>& gradient) {
    const auto& [reset, keep, candidate] = saved.gates.items;
    const Pack<L> renewed = gradient.hidden * one_minus(keep);
    const Pack<L> of_candidate = renewed * one_minus(candidate * candidate);
    const Pack<L> of_reset = of_candidate * reset * saved.extra * one_minus(reset);
    const Pack<L> of_keep = renewed * keep * (saved.hidden - candidate);
    gradient.hidden = gradient.hidden * keep;
    return {{of_reset, of_keep, of_candidate}, {of_reset, of_keep, of_candidate * reset}};
  }
};

}  // namespace caffe
