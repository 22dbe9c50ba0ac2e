// One product takes the input of all steps. Then each turn is a product of the hidden states and a
// loop over the cells, for both directions at once: the second takes the steps from the last one
// down. A state stays as it is at the steps that its sequence lacks.
#include "layers/sequence/batch.hpp"
#include "layers/sequence/cells.hpp"

namespace caffe {

// Arrays for one turn are (items, directions, ...), and those for all steps (rows, directions,
// ...).
struct RecurrentTurn {
  Index turn, directions, width;
  SequenceBatch batch;
  SequenceLengths lengths;

  // All turns share a kernel.
  CAFFE_INLINE Role role_of(int field) const {
    return field == 0 ? Role::kArgument : field < 3 ? Role::kFixed : Role::kSize;
  }

  struct Place {
    bool has_step;
    Index in_turn, in_all;
  };
  CAFFE_INLINE Place place(Index item, Index direction) const {
    const Index step = direction == 0 ? turn : batch.steps - 1 - turn;
    return {step < lengths[item], (item * directions + direction) * width,
            (batch.row(item, step) * directions + direction) * width};
  }

  template <int L, int N>
  CAFFE_INLINE Array<Pack<L>, N> load_gates(const float* from, Index at, Index c) const {
    Array<Pack<L>, N> gates;
    CAFFE_UNROLL
    for (int g = 0; g < N; ++g) gates[g] = Pack<L>::load(from + at * N + g * width + c);
    return gates;
  }

  template <int L, int N>
  CAFFE_INLINE void store_gates(const Array<Pack<L>, N>& gates, float* to, Index at,
                                Index c) const {
    CAFFE_UNROLL
    for (int g = 0; g < N; ++g) gates[g].store(to + at * N + g * width + c);
  }
};

// The fields of SavedStep, for all steps.
template <class T>
struct SavedSteps {
  T *gates, *hidden, *extra;
};

// The fields of CellState, for one turn.
struct CellStates {
  float *hidden, *cell;
};

template <class Cell>
struct AdvanceCells {
  CAFFE_KERNEL;
  RecurrentTurn turn;
  Cell cell;
  const float* recurrent;
  CellStates states;
  SavedSteps<float> tape;
  float* top;  // may be null

  template <int L>
  CAFFE_INLINE void at(Index item, Index direction, Index, Index c) const {
    constexpr int kGates = Cell::kGates;
    const auto [has_step, own, row] = turn.place(item, direction);
    CellState<L> state{Pack<L>::load(states.hidden + own + c), {}};
    state.hidden.store(tape.hidden + row + c);
    if (!has_step) {
      if (top) Pack<L>{}.store(top + row + c);
      return;
    }
    if constexpr (Cell::kStates > 1) state.cell = Pack<L>::load(states.cell + own + c);
    SavedStep<L, kGates> saved{turn.load_gates<L, kGates>(tape.gates, row, c), {}, {}};
    cell.advance(saved, turn.load_gates<L, kGates>(recurrent, own, c), state);
    turn.store_gates(saved.gates, tape.gates, row, c);
    if constexpr (Cell::kSavesExtra) saved.extra.store(tape.extra + row + c);
    if constexpr (Cell::kStates > 1) state.cell.store(states.cell + own + c);
    state.hidden.store(states.hidden + own + c);
    if (top) state.hidden.store(top + row + c);
  }
};

template <class Cell>
struct RetreatCells {
  CAFFE_KERNEL;
  RecurrentTurn turn;
  Cell cell;
  SavedSteps<const float> tape;
  const float* top_gradient;     // may be null
  const float* through_product;  // the rest of the hidden state's gradient
  CellStates gradients;
  float *of_turn, *of_input, *of_hidden;  // the gates' gradients

  template <int L>
  CAFFE_INLINE void at(Index item, Index direction, Index, Index c) const {
    constexpr int kGates = Cell::kGates;
    const auto [has_step, own, row] = turn.place(item, direction);
    CellState<L> gradient{
        Pack<L>::load(gradients.hidden + own + c) + Pack<L>::load(through_product + own + c), {}};
    GateGradients<L, kGates> gates{};
    if (has_step) {
      if (top_gradient) gradient.hidden = gradient.hidden + Pack<L>::load(top_gradient + row + c);
      if constexpr (Cell::kStates > 1) gradient.cell = Pack<L>::load(gradients.cell + own + c);
      SavedStep<L, kGates> saved{
          turn.load_gates<L, kGates>(tape.gates, row, c), Pack<L>::load(tape.hidden + row + c), {}};
      if constexpr (Cell::kSavesExtra) saved.extra = Pack<L>::load(tape.extra + row + c);
      gates = cell.retreat(saved, gradient);
      if constexpr (Cell::kStates > 1) gradient.cell.store(gradients.cell + own + c);
    }
    gradient.hidden.store(gradients.hidden + own + c);
    turn.store_gates(gates.of_hidden, of_turn, own, c);
    turn.store_gates(gates.of_input, of_input, row, c);
    if constexpr (Cell::kSharesDiffer) turn.store_gates(gates.of_hidden, of_hidden, row, c);
  }
};

}  // namespace caffe

#ifndef CAFFE_DEVICE_CODE

#include "caffe/filler.hpp"
#include "ops/quaternion_dense.hpp"

namespace caffe {

// The bottoms are the input, perhaps the initial states, and perhaps the lengths. The tops are the
// output and perhaps the final states. The blobs are the input's weights, the hidden state's, the
// bias, and for a GRU the hidden state's bias.
template <class Cell>
class QuaternionRecurrentLayer : public Layer {
  static constexpr int kGates = Cell::kGates, kStates = Cell::kStates;

 public:
  LayerTraits traits() const override {
    return {.bottoms = {1, 2 + kStates},
            .tops = {1, 1 + kStates},
            .differentiable_bottoms = 1 + given_states_};
  }
  OperatorTraits operator_traits() const override {
    const Index floats = batch_.rows() * channels();
    return {.workspace = kGates * floats,
            .more_workspaces = std::vector<Index>(1 + Cell::kSavesExtra, floats)};
  }

  void setup(const Blobs& bottom, const Blobs&) override {
    batch_ = sequences_in(bottom[0]->shape(), own().flag("time_first"));
    require_quaternion_channels(bottom[0]->shape(), 2);
    width_ = 4 * own().integer("num_output");
    require(width_ > 0, "num_output is missing or zero");
    directions_ = 1 + own().flag("bidirectional");
    if constexpr (std::is_same_v<Cell, RnnCell>) {
      cell_.rectifies = own().string("activation") == "RELU";
    } else {
      require(!own().has("activation"), "activation is for QuaternionRNN");
    }
    has_lengths_ = bottom.size() > 1 && bottom.back()->shape().count(1) == 1;
    given_states_ = int(bottom.size()) - 1 - has_lengths_;
    require(given_states_ == 0 || given_states_ == kStates, "the bottoms must be the input, then ",
            kStates > 1 ? "both initial states or neither" : "perhaps the initial state",
            ", and last perhaps a length for each item");

    add_weights(batch_.channels, "weight_filler");
    add_weights(width_, own().has("recurrent_filler") ? "recurrent_filler" : "weight_filler");
    for (int i = 0; own().flag("bias_term") && i < 1 + Cell::kSharesDiffer; ++i)
      fill_or(add_blob({directions_, kGates * width_}), own(), "bias_filler", 0, draw_random());
  }

  void reshape(const Blobs& bottom, const Blobs& top) override {
    batch_ = sequences_in(bottom[0]->shape(), batch_.time_first);
    require(batch_.channels == blobs()[0]->shape()[2], "a bottom of shape ", bottom[0]->shape(),
            " does not have the layer's ", blobs()[0]->shape()[2], " channels on its last axis");
    const Shape by_direction{directions_, batch_.items, width_}, by_item{batch_.items, channels()};
    for (int i = 1; i <= given_states_; ++i) {
      const Shape& shape = bottom[i]->shape();
      require(shape == by_direction || shape == by_item, "an initial state must have shape ",
              by_direction, " or ", by_item, ", not ", shape);
    }
    if (has_lengths_) require_lengths(bottom.back()->shape(), batch_);
    top[0]->reshape(every_step() ? shape_of(batch_, channels()) : by_item,
                    {.quaternions = !every_step()});
    for (size_t i = 1; i < top.size(); ++i) top[i]->reshape(by_direction);
  }

  void forward(Recorder& recorder, const Ports& ports) const override {
    check_lengths(recorder, batch_.items, turn(ports, 0).lengths);
    const SavedSteps<float> saved = tape<float>(ports);
    input_product().forward(
        recorder, {{ports.bottom[0]}, {{{}, saved.gates, nullptr}}, weights(ports, 0), nullptr});

    Array<float*, 2> states{};
    for (int i = 0; i < kStates; ++i) {
      states[i] = given_states_ ? by_item(recorder, ports.bottom[1 + i], &Port::data)
                                : zero_states(recorder);
    }
    float* const recurrent = recorder.scratch(kGates * plane());
    const Ports inner{
        {{{}, states[0], nullptr}}, {{{}, recurrent, nullptr}}, weights(ports, 1), nullptr};
    for (Index t = 0; t < batch_.steps; ++t) {
      hidden_product(batch_.items).forward(recorder, inner);
      map_cells(recorder, AdvanceCells<Cell>{turn(ports, t),
                                             cell_,
                                             recurrent,
                                             {states[0], states[1]},
                                             saved,
                                             every_step() ? ports.top[0].data : nullptr});
    }
    if (!every_step()) give(recorder, states[0], ports.top[0], &Port::data);
    for (size_t i = 1; i < ports.top.size(); ++i)
      give(recorder, states[int(i) - 1], ports.top[i], &Port::data);
  }

  void backward(Recorder& recorder, const Ports& ports) const override {
    Array<float*, 2> gradients{};
    for (int i = 0; i < kStates; ++i) {
      gradients[i] = 1 + i < std::ssize(ports.top)
                         ? by_item(recorder, ports.top[1 + i], &Port::diff)
                         : zero_states(recorder);
    }
    float* const through =
        every_step() ? zero_states(recorder) : by_item(recorder, ports.top[0], &Port::diff);
    const Index all_gates = kGates * batch_.rows() * channels();
    float* const of_turn = recorder.scratch(kGates * plane());
    float* const of_input = recorder.scratch(all_gates);
    float* const of_hidden = Cell::kSharesDiffer ? recorder.scratch(all_gates) : nullptr;
    const Ports inner{{{{}, nullptr, through, true}},
                      {{{}, nullptr, of_turn}},
                      {{{}, ports.param[1].data, nullptr}},
                      nullptr};
    for (Index t = batch_.steps - 1; t >= 0; --t) {
      map_cells(recorder, RetreatCells<Cell>{turn(ports, t),
                                             cell_,
                                             tape<const float>(ports),
                                             every_step() ? ports.top[0].diff : nullptr,
                                             through,
                                             {gradients[0], gradients[1]},
                                             of_turn,
                                             of_input,
                                             of_hidden});
      if (t > 0 || given_states_) hidden_product(batch_.items).backward(recorder, inner);
    }
    if (given_states_) recorder.add(plane(), gradients[0], through, gradients[0]);
    for (int i = 0; i < given_states_; ++i) {
      if (ports.bottom[1 + i].wants_gradient)
        give(recorder, gradients[i], ports.bottom[1 + i], &Port::diff);
    }

    hidden_product(batch_.rows())
        .backward(recorder, {{{{}, tape<float>(ports).hidden, nullptr}},
                             {{{}, nullptr, of_hidden ? of_hidden : of_input}},
                             weights(ports, 1),
                             nullptr});
    input_product().backward(
        recorder, {{ports.bottom[0]}, {{{}, nullptr, of_input}}, weights(ports, 0), nullptr});
  }

 private:
  const Params& own() const { return params().message("quaternion_recurrent_param"); }
  bool every_step() const { return own().string("output") == "EVERY_STEP"; }
  Index channels() const { return directions_ * width_; }
  Index plane() const { return batch_.items * channels(); }

  void add_weights(Index inputs, std::string_view filler) {
    const Index outputs = kGates * width_ / 4;
    Blob& blob = add_blob({directions_, outputs, inputs});
    Filler(own().message(filler), {directions_ * outputs, inputs},
           {float(inputs) / 4, float(width_) / 4, 1}, "qxavier")
        .fill(blob, draw_random());
  }

  // Of the input (0) or of the hidden state (1), with any bias.
  static std::vector<Port> weights(const Ports& ports, size_t side) {
    std::vector<Port> chosen;
    for (size_t i = side; i < ports.param.size(); i += 2) chosen.push_back(ports.param[i]);
    return chosen;
  }

  QuaternionDense input_product() const {
    return {batch_.rows(), 1, batch_.channels, kGates * channels()};
  }
  QuaternionDense hidden_product(Index rows) const {
    return {rows, directions_, width_, kGates * width_};
  }

  RecurrentTurn turn(const Ports& ports, Index t) const {
    return {t,
            directions_,
            width_,
            batch_,
            {has_lengths_ ? ports.bottom.back().data : nullptr, batch_.steps}};
  }

  template <class T>
  static SavedSteps<T> tape(const Ports& ports) {
    return {ports.workspace, ports.more_workspaces[0],
            Cell::kSavesExtra ? ports.more_workspaces[1] : nullptr};
  }

  template <class F>
  void map_cells(Recorder& recorder, const F& functor) const {
    recorder.map_channels({batch_.items, directions_, 1, width_}, {.channel_stride = 1}, functor,
                          2 * kGates);
  }

  float* zero_states(Recorder& recorder) const {
    float* const states = recorder.scratch(plane());
    recorder.fill(plane(), states, 0);
    return states;
  }

  // Where a blob of states has a direction's first item, and how far apart its items are.
  std::pair<float*, Index> states_in(const Port& port, float* Port::* side, Index direction) const {
    const bool by_direction = port.shape.axes() == 3;
    return {port.*side + direction * width_ * (by_direction ? batch_.items : 1),
            by_direction ? width_ : channels()};
  }

  float* by_item(Recorder& recorder, const Port& port, float* Port::* side) const {
    float* const states = recorder.scratch(plane());
    for (Index d = 0; d < directions_; ++d) {
      const auto [from, stride] = states_in(port, side, d);
      recorder.copy_rows(batch_.items, width_, {from, stride, states + d * width_, channels()});
    }
    return states;
  }

  void give(Recorder& recorder, const float* states, const Port& port, float* Port::* side) const {
    for (Index d = 0; d < directions_; ++d) {
      const auto [to, stride] = states_in(port, side, d);
      recorder.copy_rows(batch_.items, width_, {states + d * width_, channels(), to, stride});
    }
  }

  Cell cell_{};
  SequenceBatch batch_{};
  Index directions_ = 1, width_ = 0;  // reals in one direction's state
  int given_states_ = 0;
  bool has_lengths_ = false;
};

using QuaternionRNNLayer = QuaternionRecurrentLayer<RnnCell>;
using QuaternionLSTMLayer = QuaternionRecurrentLayer<LstmCell>;
using QuaternionGRULayer = QuaternionRecurrentLayer<GruCell>;

REGISTER_LAYER_CLASS(QuaternionRNN);
REGISTER_LAYER_CLASS(QuaternionLSTM);
REGISTER_LAYER_CLASS(QuaternionGRU);

}  // namespace caffe

#endif
