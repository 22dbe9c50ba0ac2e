#include "graph/graph.hpp"

#include <algorithm>

namespace caffe {

std::vector<Node*> Graph::consumers() {
  std::vector<Node*> readers(values.size());
  for (Node& node : nodes) {
    for (const int bottom : node.bottom) readers[bottom] = &node;
  }
  return readers;
}

bool Graph::drop_idle_nodes() {
  return std::erase_if(nodes,
                       [](const Node& node) { return !node.runs_forward && !node.runs_backward; });
}

bool Graph::is_empty(const Node& node) const {
  const auto empty = [&](int index) { return values[index].shape.count() == 0; };
  return !node.bottom.empty() && std::ranges::all_of(node.bottom, empty) &&
         std::ranges::all_of(node.top, empty);
}

Ports Graph::ports(Recorder& recorder, const Node& node, bool backward) const {
  const auto port = [&](int index, bool wants_gradient) {
    const Value& value = values[index];
    return Port{value.shape,
                recorder.use(backward && value.saved ? value.saved : value.data),
                recorder.use(value.diff),
                wants_gradient,
                channels_last.contains(value.data.get()),
                channels_last.contains(value.diff.get()),
                value.rectifier,
                value.gate,
                recorder.use<unsigned char>(value.signs)};
  };
  Ports result{{}, {}, {}, recorder.use(node.workspaces[0])};
  for (size_t i = 1; i < node.workspaces.size(); ++i)
    result.more_workspaces.push_back(recorder.use(node.workspaces[i]));
  for (size_t i = 0; i < node.bottom.size(); ++i) {
    result.bottom.push_back(port(node.bottom[i], node.propagates[i]));
  }
  for (const int top : node.top) result.top.push_back(port(top, false));
  const auto addend = [&](const SlotPtr& slot) {
    return Port::Addend{recorder.use(slot), channels_last.contains(slot.get())};
  };
  if (node.addend >= 0) result.top[0].data_addend = addend(values[node.addend].data);
  if (node.gradient_addend >= 0)
    result.bottom[0].diff_addend = addend(values[node.gradient_addend].diff);
  for (const Parameter& param : node.params) {
    result.param.push_back(
        {param.shape, recorder.use(param.data), recorder.use(param.diff), param.learns});
  }
  return result;
}

void Graph::forward(Recorder& recorder, const Node& node) const {
  recorder.begin(node.name, node.place);
  for (const int bottom : node.bottom) {
    const Value& value = values[bottom];
    if (value.saved)
      recorder.copy(value.shape.count(), recorder.use(value.data), recorder.use(value.saved));
  }
  node.op->forward(recorder, ports(recorder, node, false));
}

void Graph::record_forward(Recorder& recorder) const {
  for (const Value& value : values) {
    if (!value.refills_diff) continue;
    recorder.begin("loss weights");
    recorder.fill(value.shape.count(), recorder.use(value.diff), value.loss_weight);
  }
  for (const Node& node : nodes) {
    if (node.runs_forward && !is_empty(node)) forward(recorder, node);
  }
}

void Graph::record_backward(Recorder& recorder) const {
  for (auto node = nodes.rbegin(); node != nodes.rend(); ++node) {
    if (!node->runs_backward || is_empty(*node)) continue;
    recorder.begin(node->name + " backward", node->place);
    node->op->backward(recorder, ports(recorder, *node, true));
  }
}

}  // namespace caffe
