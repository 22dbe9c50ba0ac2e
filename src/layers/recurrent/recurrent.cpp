#include "caffe/channelwise.hpp"
#include "layers/recurrent/lstm_cell.hpp"

namespace caffe {

// to = base + from * continues, for each item. `base` may be null.
struct Carry {
  CAFFE_KERNEL;
  Index width;
  const float *base, *from, *continues;
  float* to;

  CAFFE_INLINE void operator()(Index, Index item, Index i) const {
    const Index at = item * width + i;
    to[at] = (base ? base[at] : 0) + from[at] * continues[item];
  }
};

}  // namespace caffe

#ifndef CAFFE_DEVICE_CODE

#include "caffe/filler.hpp"
#include "caffe/ops/convolve.hpp"

namespace caffe {

// Runs a cell over (steps, items, ...). The bottoms are the input, a flag that is 0 where a
// sequence starts, perhaps an input that is the same at every step, and with expose_hidden the
// initial states. As in Caffe, no gradient passes through exposed states.
class RecurrentLayer : public Layer {
 public:
  LayerTraits traits() const override {
    const int exposed = own().flag("expose_hidden") ? states() : 0;
    return {.bottoms = {2 + exposed, 3 + exposed},
            .tops = {1 + exposed, 1 + exposed},
            .differentiable_bottoms = params().size("bottom") - exposed};
  }
  OperatorTraits operator_traits() const override {
    return {.workspace = steps_ * plane() * (gates() + 2) + plane()};
  }
  std::vector<BufferPtr> state() const override { return {carried_}; }

  void setup(const Blobs& bottom, const Blobs&) override {
    width_ = own().integer("num_output");
    require(width_ > 0, "num_output is missing or zero");
    has_static_ = traits().differentiable_bottoms == 3;
    require(!has_static_ || bottom[2]->count() > 0, "the static input is empty");
    add_weights(gates() * width_, bottom[0]->shape().count(2));
    add_bias(gates() * width_);
    if (has_static_) add_weights(gates() * width_, bottom[2]->shape().count(1));
    add_weights(gates() * width_, width_);
  }

  void reshape(const Blobs& bottom, const Blobs& top) override {
    const Shape& input = bottom[0]->shape();
    require(input.axes() >= 2 && input.count() > 0 && input.count(2) == blobs()[0]->shape()[1] &&
                bottom[1]->shape() == input.slice(0, 2),
            "the first two bottoms must be (steps, items, ", blobs()[0]->shape()[1],
            " values) and (steps, items), not ", input, " and ", bottom[1]->shape());
    steps_ = input[0], items_ = input[1];
    for (int i = 2; i < std::ssize(bottom); ++i) {
      const Index expected = has_static_ && i == 2 ? items_ * blobs()[2]->shape()[1] : plane();
      require(bottom[i]->count() == expected, "bottom ", i, " must have ", expected,
              " values, but its shape is ", bottom[i]->shape());
    }
    if (!carried_ || carried_->bytes() != 4 * states() * plane())
      carried_ = make_buffer(states() * plane());
    for (const BlobPtr& blob : top) blob->reshape({blob == top[0] ? steps_ : 1, items_, width_});
  }

 protected:
  // The workspace. `extra` has steps + 1 planes, for the cell's own use.
  struct Tape {
    float *gates, *hidden_inputs, *extra;
  };

  const Params& own() const { return params().message("recurrent_param"); }
  Index plane() const { return items_ * width_; }
  Extent extent() const { return {1, items_, width_}; }
  const float* continues(const Ports& ports, Index t) const {
    return ports.bottom[1].data + t * items_;
  }
  int recurrent_blob() const { return 2 + has_static_; }

  Tape tape(const Ports& ports) const {
    float* const hidden_inputs = ports.workspace + steps_ * plane() * gates();
    return {ports.workspace, hidden_inputs, hidden_inputs + steps_ * plane()};
  }

  void add_weights(Index outputs, Index inputs) {
    fill_or(add_blob({outputs, inputs}), own(), "weight_filler", 0, draw_random());
  }
  void add_bias(Index outputs) {
    fill_or(add_blob({outputs}), own(), "bias_filler", 0, draw_random());
  }

  static void project(Recorder& recorder, Index rows, float* from, std::vector<Port> params,
                      float* to) {
    const Shape& shape = params[0].shape;
    dense(rows, shape[1], shape[0])
        .forward(recorder, {{{{}, from, nullptr}}, {{{}, to, nullptr}}, params, nullptr});
  }

  // `input_gradient` may be null.
  static void project_back(Recorder& recorder, Index rows, float* input, float* input_gradient,
                           std::vector<Port> params, float* gradient) {
    const Shape& shape = params[0].shape;
    dense(rows, shape[1], shape[0])
        .backward(recorder, {{{{}, input, input_gradient, input_gradient != nullptr}},
                             {{{}, nullptr, gradient}},
                             params,
                             nullptr});
  }

  const float* initial_state(Recorder& recorder, const Ports& ports, int which) const {
    if (ports.top.size() == 1) return recorder.use(carried_) + which * plane();
    return ports.bottom[2 + has_static_ + which].data;
  }

  void keep_state(Recorder& recorder, const Ports& ports, int which, const float* values) const {
    recorder.copy(plane(), values,
                  ports.top.size() == 1 ? recorder.use(carried_) + which * plane()
                                        : ports.top[1 + which].data);
  }

  // Calls step(t, gates), which must write step t of `hidden`.
  template <class Step>
  void unroll(Recorder& recorder, const Ports& ports, const float* hidden, Step step) const {
    const Tape saved = tape(ports);
    const Index count = gates() * plane();
    project(recorder, steps_ * items_, ports.bottom[0].data, {ports.param[0], ports.param[1]},
            saved.gates);
    float *const fixed = recorder.scratch(count), *const recurrent = recorder.scratch(count);
    if (has_static_) project(recorder, items_, ports.bottom[2].data, {ports.param[2]}, fixed);
    for (Index t = 0; t < steps_; ++t) {
      float *const input = saved.hidden_inputs + t * plane(), *const own_gates =
                                                                  saved.gates + t * count;
      const float* const previous =
          t == 0 ? initial_state(recorder, ports, 0) : hidden + (t - 1) * plane();
      recorder.map(extent(), Carry{width_, nullptr, previous, continues(ports, t), input});
      project(recorder, items_, input, {ports.param[recurrent_blob()]}, recurrent);
      recorder.add(count, own_gates, recurrent, own_gates);
      if (has_static_) recorder.add(count, own_gates, fixed, own_gates);
      step(t, own_gates);
    }
    keep_state(recorder, ports, 0, hidden + (steps_ - 1) * plane());
  }

  // Calls step(t, gradient of the hidden state, gradient of the gates), which must write the last.
  template <class Step>
  void unroll_back(Recorder& recorder, const Ports& ports, const float* hidden_gradient,
                   Step step) const {
    const Index count = gates() * plane();
    float *const gate_gradient = recorder.scratch(steps_ * count), *const carried =
                                                                       recorder.scratch(plane());
    const Port& weights = ports.param[recurrent_blob()];
    const Port fixed_weights{weights.shape, weights.data, nullptr};
    for (Index t = steps_ - 1; t >= 0; --t) {
      const float* gradient = hidden_gradient + t * plane();
      if (t + 1 < steps_) {
        project_back(recorder, items_, nullptr, carried, {fixed_weights},
                     gate_gradient + (t + 1) * count);
        recorder.map(extent(), Carry{width_, gradient, carried, continues(ports, t + 1), carried});
        gradient = carried;
      }
      step(t, gradient, gate_gradient + t * count);
    }

    const auto wanted = [](const Port& port) { return port.wants_gradient ? port.diff : nullptr; };
    const Port& input = ports.bottom[0];
    project_back(recorder, steps_ * items_, tape(ports).hidden_inputs, nullptr, {weights},
                 gate_gradient);
    project_back(recorder, steps_ * items_, input.data, wanted(input),
                 {ports.param[0], ports.param[1]}, gate_gradient);
    if (!has_static_) return;
    float* const total = recorder.scratch(count);
    sum_channels(recorder, steps_, {count, 1}, 1, Elements{{gate_gradient, count, count, 1, count}},
                 AddToGradient{{total, true}});
    project_back(recorder, items_, ports.bottom[2].data, wanted(ports.bottom[2]), {ports.param[2]},
                 total);
  }

  Index steps_ = 0, items_ = 0, width_ = 0;

 private:
  virtual int gates() const = 0;
  virtual int states() const = 0;

  bool has_static_ = false;
  BufferPtr carried_;  // the states that the next forward pass starts from
};

// The tape's extra planes are the cells.
class LSTMLayer : public RecurrentLayer {
 public:
  void forward(Recorder& recorder, const Ports& ports) const override {
    float *const cells = tape(ports).extra, *const hidden = ports.top[0].data;
    recorder.copy(plane(), initial_state(recorder, ports, 1), cells);
    unroll(recorder, ports, hidden, [&](Index t, const float*) {
      recorder.map(extent(),
                   LstmStep{inputs(ports, t), cells + (t + 1) * plane(), hidden + t * plane()}, 1,
                   kLstmCycles);
    });
    keep_state(recorder, ports, 1, cells + steps_ * plane());
  }

  void backward(Recorder& recorder, const Ports& ports) const override {
    float* const cell_gradient = recorder.scratch(plane());
    recorder.fill(plane(), cell_gradient, 0);
    unroll_back(recorder, ports, ports.top[0].diff, [&](Index t, const float* from, float* to) {
      recorder.map(extent(),
                   LstmStepGradient{inputs(ports, t), cell_gradient, from, cell_gradient, to}, 1,
                   kLstmCycles);
    });
  }

 private:
  int gates() const override { return 4; }
  int states() const override { return 2; }

  LstmInputs inputs(const Ports& ports, Index t) const {
    return {width_, tape(ports).extra + t * plane(), tape(ports).gates + 4 * t * plane(),
            continues(ports, t)};
  }
};

// h = tanh(gates), and the top is tanh(W h + b). The tape's extra planes are h.
class RNNLayer : public RecurrentLayer {
 public:
  void setup(const Blobs& bottom, const Blobs& top) override {
    RecurrentLayer::setup(bottom, top);
    add_weights(width_, width_);
    add_bias(width_);
  }

  void forward(Recorder& recorder, const Ports& ports) const override {
    float *const hidden = tape(ports).extra, *const top = ports.top[0].data;
    unroll(recorder, ports, hidden, [&](Index t, const float* own_gates) {
      recorder.map(plane(), ApplyFunction<TanH>{{}, own_gates, hidden + t * plane()});
    });
    project(recorder, steps_ * items_, hidden, output_params(ports), top);
    recorder.map(steps_ * plane(), ApplyFunction<TanH>{{}, top, top});
  }

  void backward(Recorder& recorder, const Ports& ports) const override {
    const Port& top = ports.top[0];
    float* const hidden = tape(ports).extra;
    float *const before_squash = recorder.scratch(top.count()), *const gradient =
                                                                    recorder.scratch(top.count());
    recorder.map(top.count(), ApplySlope<TanH>{{}, top.data, top.diff, before_squash});
    project_back(recorder, steps_ * items_, hidden, gradient, output_params(ports), before_squash);
    unroll_back(recorder, ports, gradient, [&](Index t, const float* from, float* to) {
      recorder.map(plane(), ApplySlope<TanH>{{}, hidden + t * plane(), from, to});
    });
  }

 private:
  int gates() const override { return 1; }
  int states() const override { return 1; }

  static std::vector<Port> output_params(const Ports& ports) {
    return {ports.param.end() - 2, ports.param.end()};
  }
};

REGISTER_LAYER_CLASS(LSTM);
REGISTER_LAYER_CLASS(RNN);

}  // namespace caffe

#endif
