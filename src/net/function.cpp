#include "net/function.hpp"

#include <algorithm>
#include <set>
#include <utility>

#include "graph/passes.hpp"
#include "ops/blocks.hpp"

namespace caffe {
namespace {

// A blob as items x channels x pixels.
struct Extents {
  Index items;
  Port::Geometry geometry;
};

Extents extents_of(const Argument& argument, const Shape& shape) {
  if (argument.transposed) return {1, {shape.back(), shape.count(0, shape.axes() - 1)}};
  const int last = max(shape.axes() - 1, 0);
  const int axis = argument.axis < 0 ? last : min(argument.axis, last);
  return {shape.count(0, axis), {shape.size_or_one(axis), shape.count(axis + 1)}};
}

template <class T>
Blocks<T> blocks_of(Recorder& recorder, const Argument& argument, int array, Extents extents) {
  const auto [channels, pixels] = extents.geometry;
  require(channels % argument.components == 0, channels, " channels do not make ",
          argument.components, " blocks");
  const Index numbers = channels / argument.components,
              item = channels * pixels / argument.arrays();
  const bool last = argument.channels_last || pixels == 1;
  const Index block_stride = last ? numbers : numbers * pixels;
  const auto block = [&](int c) -> T* {
    if (c > 0 && argument.components != 4) return nullptr;
    return argument.apart ? recorder.use_variable(array + c, extents.items * item)
                          : recorder.use_variable(array, extents.items * item) + c * block_stride;
  };
  return {block(0),
          block(1),
          block(2),
          block(3),
          argument.components,
          argument.conjugated ? -1.f : 1.f,
          item,
          block_stride,
          last ? 1 : pixels,
          last ? item / max(pixels, 1) : 1};
}

// Between one of the caller's arrays and a port's data or diff.
void move(Recorder& recorder, const Argument& argument, int array, Port port, bool diff,
          bool inward) {
  if (diff) port.data = port.diff, port.data_channels_last = port.diff_channels_last;
  port.data_channels_last |= argument.transposed;
  const Extents extents = extents_of(argument, port.shape);
  const Tensor<float> ours = port.write_data(extents.geometry).tensor;
  const Index items = extents.items, pixels = extents.geometry.pixels;
  inward ? move_blocks(recorder, items, pixels,
                       blocks_of<const float>(recorder, argument, array, extents), ours)
         : move_blocks(recorder, items, pixels,
                       blocks_of<float>(recorder, argument, array, extents), ours.readonly());
}

bool is_as_ours(const Argument& argument) {
  return argument.components == 1 && !argument.transposed;
}

// Gives a top that its layer fills in only once, such as DummyData's, those values in every call.
class Constant final : public Operator {
 public:
  Constant(OperatorPtr layer, std::vector<BufferPtr> values)
      : layer_(std::move(layer)), values_(std::move(values)) {}

  void forward(Recorder& recorder, const Ports& ports) const override {
    for (size_t i = 0; i < values_.size(); ++i) {
      if (values_[i])
        recorder.copy(ports.top[i].count(), recorder.use(values_[i]), ports.top[i].data);
    }
    layer_->forward(recorder, ports);
  }

 private:
  OperatorPtr layer_;
  std::vector<BufferPtr> values_;
};

int count_arrays(const std::vector<Argument>& arguments) {
  int count = 0;
  for (const Argument& argument : arguments) count += argument.arrays();
  return count;
}

void refuse_unfit(const LoweredLayer& lowered) {
  const LayerSpec& spec = lowered.layer->spec();
  require(!spec.host.setup, spec.place,
          ": it runs in Python, so it cannot be part of a PyTorch module");
  require(!lowered.sizes_vary, spec.place,
          ": its tops' sizes depend on the data, so it cannot be part of a PyTorch module");
}

}  // namespace

// Brings an input in, or takes an output out. So every blob is hidden, and the plan is free.
class Function::Boundary final : public Operator {
 public:
  Boundary(const Argument& argument, int array, int gradient_array)
      : argument_(argument), array_(array), gradient_array_(gradient_array) {}

  OperatorTraits operator_traits() const override { return {.any_layout = argument_.axis == 1}; }

  void forward(Recorder& recorder, const Ports& ports) const override {
    move(recorder, argument_, array_, only(ports), false, ports.bottom.empty());
  }

  void backward(Recorder& recorder, const Ports& ports) const override {
    move(recorder, argument_, gradient_array_, only(ports), true, ports.top.empty());
  }

 private:
  static const Port& only(const Ports& ports) {
    return ports.top.empty() ? ports.bottom[0] : ports.top[0];
  }

  const Argument argument_;
  const int array_, gradient_array_;
};

Function::Function(Net& net, const Signature& signature)
    : values_(count_arrays(signature.inputs) + count_arrays(signature.parameters) +
              count_arrays(signature.outputs)) {
  for (size_t i = 0; i < signature.inputs.size(); ++i)
    net.reshape_blob(signature.inputs[i].index, signature.shapes.at(i));
  net.reshape();
  for (const Argument& output : signature.outputs)
    output_shapes_.push_back(net.blobs().at(output.index)->shape());
  for (const Learnable& learnable : net.learnables()) learnable.blob->data_storage()->release();

  const bool backward = std::ranges::any_of(signature.inputs, &Argument::wants_gradient) ||
                        std::ranges::any_of(signature.parameters, &Argument::wants_gradient);
  Graph graph = build_graph(lower(net, signature), {},
                            {.purpose = backward ? Purpose::kIteration : Purpose::kInference,
                             .any_size = signature.any_size});
  lend_parameters(net, signature, graph);
  optimise(graph, *net.backend());

  Recorder forward(net.backend(), &faults_, graph.any_size);
  move_parameters(forward, false);
  graph.record_forward(forward);
  Recording recordings[] = {with_lent_state(forward.take()), {}};
  if (backward) {
    Recorder recorder(net.backend(), &faults_, graph.any_size);
    const SlotSet inputs = fetch_inputs_again(graph, recorder);
    recorder.start_fresh_gradients();
    graph.record_backward(recorder);
    move_parameters(recorder, true);
    recordings[1] = with_lent_state(recorder.take());
    activations_ = place_activations(recordings[0], recordings[1], inputs);
  }
  for (int i = 0; i <= backward; ++i) {
    passes_[i] =
        std::make_unique<BorrowingProgram>(std::move(recordings[i]), activations_, net.backend());
  }
}

// The caller usually holds its inputs anyway, so copies on the tape would double their memory.
SlotSet Function::fetch_inputs_again(Graph graph, Recorder& recorder) {
  std::erase_if(graph.nodes,
                [](const Node& node) { return !node.as<Boundary>() || node.top.empty(); });
  graph.record_forward(recorder);
  SlotSet slots;
  for (const Node& node : graph.nodes) slots.insert(graph.values[node.top[0]].data.get());
  return slots;
}

// The net's layers between boundaries, with only the gradients that lead to a wanted one.
std::vector<LoweredPtr> Function::lower(Net& net, const Signature& signature) {
  struct Made {
    LoweredLayer::End end;
    LayerPtr layer;
  };
  std::map<int, Made> made;        // by blob
  std::set<int> wanted, learning;  // the diffs' variables
  for (const Argument& parameter : signature.parameters) {
    if (parameter.wants_gradient) learning.insert(net.learnables().at(parameter.index).diff);
  }
  std::vector<LoweredPtr> layers;
  const auto add_boundary = [&](const Argument& argument, int array, bool is_input) {
    const auto& [end, layer] = made.at(argument.index);
    LoweredLayer boundary{.layer = layer,
                          .op = std::make_shared<Boundary>(argument, array, values_ + array),
                          .bottom = {},
                          .top = {},
                          .params = {},
                          .runs_backward = wanted.contains(end.diff),
                          .workspaces = {nullptr},
                          .saved_bottoms = {nullptr},
                          .saved_tops = {nullptr}};
    is_input ? boundary.top.push_back({end})
             : boundary.bottom.push_back({end, boundary.runs_backward});
    layers.push_back(std::make_shared<LoweredLayer>(std::move(boundary)));
  };

  for (int l = 0; l < std::ssize(net.layers()); ++l) {
    LoweredLayer own = *net.runtime().layer(l);
    refuse_unfit(own);
    const std::vector<int>& tops = net.wiring()[l].top;
    for (size_t i = 0; i < tops.size(); ++i) made[tops[i]] = {own.top[i], own.layer};
    if (own.layer->type() == "Input") {
      for (int i = 0; i < std::ssize(signature.inputs); ++i) {
        const Argument& input = signature.inputs[i];
        if (!std::ranges::count(tops, input.index)) continue;
        if (input.wants_gradient) wanted.insert(made[input.index].end.diff);
        add_boundary(input, i, true);
      }
      continue;
    }
    if (std::ranges::any_of(own.top, &LoweredLayer::Top::given)) {
      std::vector<BufferPtr> values;
      for (size_t i = 0; i < tops.size(); ++i)
        values.push_back(std::exchange(own.top[i].given, false) ? net.blobs()[tops[i]]->data()
                                                                : nullptr);
      own.op = std::make_shared<Constant>(own.op, std::move(values));
    }
    const Params& params = own.layer->params();
    own.runs_backward = false;
    for (int i = 0; i < std::ssize(own.bottom); ++i) {
      const bool allowed = !params.size("propagate_down") || params.flag("propagate_down", i);
      own.runs_backward |= own.bottom[i].propagates &=
          allowed && wanted.contains(own.bottom[i].diff);
    }
    for (LoweredLayer::Parameter& param : own.params)
      own.runs_backward |= param.learns = learning.contains(param.diff);
    for (LoweredLayer::Top& top : own.top) {
      top.loss_weight = 0;
      own.runs_backward ? void(wanted.insert(top.diff)) : void(wanted.erase(top.diff));
    }
    lend_state(own);
    layers.push_back(std::make_shared<LoweredLayer>(std::move(own)));
  }
  int array = values_ - int(signature.outputs.size());
  for (const Argument& output : signature.outputs) add_boundary(output, array++, false);
  return layers;
}

// A parameter's slots become the caller's arrays, or hidden copies of them in our order.
void Function::lend_parameters(const Net& net, const Signature& signature, Graph& graph) {
  require(signature.parameters.size() == net.learnables().size(), "the net has ",
          net.learnables().size(), " parameters, not ", signature.parameters.size());
  std::map<int, Parameter> known;
  for (const Node& node : graph.nodes) {
    for (const Parameter& param : node.params) known.emplace(param.data->variable, param);
  }
  int array = int(signature.inputs.size());
  for (const Argument& argument : signature.parameters) {
    const Parameter& own = known.at(net.learnables().at(argument.index).data);
    const bool direct = is_as_ours(argument);
    own.data->variable = direct ? array : -1;
    own.diff->variable = direct && argument.wants_gradient ? values_ + array : -1;
    weights_.push_back({argument, array, own});
    array += argument.arrays();
  }
}

void Function::move_parameters(Recorder& recorder, bool backward) const {
  recorder.begin(backward ? "gradients of the weights" : "weights");
  for (const auto& [argument, array, own] : weights_) {
    if (backward && !argument.wants_gradient) continue;
    // Blocks within one array, such as a bias's, span all of it.
    const Port port{argument.apart ? own.shape : Shape{own.shape.count()}, recorder.use(own.data),
                    recorder.use(own.diff)};
    if (backward) recorder.started(port.diff, port.count());  // if no layer has written it
    if (!is_as_ours(argument))
      move(recorder, argument, array + backward * values_, port, backward, !backward);
  }
}

void Function::lend_state(const LoweredLayer& layer) {
  for (const BufferPtr& buffer : layer.state) {
    if (!buffer) continue;
    if (buffer == layer.layer->cursor()) seed_offsets_.push_back(state_bytes_);
    state_offsets_[buffer] = state_bytes_;
    state_bytes_ += Arena::size_of({buffer->bytes()});
  }
}

Recording Function::with_lent_state(Recording recording) const {
  for (Step& step : recording.steps) {
    for (Access& access : step.accesses) {
      const auto found = state_offsets_.find(recording.slots[access.slot]->buffer);
      if (found != state_offsets_.end()) access.offset += found->second;
    }
  }
  for (SlotPtr& slot : recording.slots) {
    if (state_offsets_.contains(slot->buffer))
      slot = std::make_shared<Slot>(Slot{state_bytes_, 2 * values_});
  }
  return recording;
}

BorrowingProgram& Function::pass(bool backward) const {
  require(passes_[backward] != nullptr, "no gradient was asked for, so there is no backward pass");
  return *passes_[backward];
}

std::vector<Kernel> Function::kernels() const {
  std::vector<Kernel> all;
  for (const auto& pass : passes_) {
    if (pass) std::ranges::move(kernels_of(pass->program().body.stages), std::back_inserter(all));
  }
  return all;
}

void Function::run(bool backward, const BorrowingProgram::Loan& loan) {
  require(std::ssize(loan.arguments) == arrays(), "the net takes ", arrays(), " arrays, not ",
          loan.arguments.size());
  pass(backward).run(loan, faults_);
}

}  // namespace caffe
