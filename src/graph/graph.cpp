#include "graph/graph.hpp"

#include <algorithm>
#include <utility>

namespace caffe {

// Does nothing, but the steps that write `later` have to wait for those that write `earlier`.
struct Await {
  const float* earlier;
  float* later;
  CAFFE_INLINE void operator()(Index) const {}
};

// Slots that only a grouping's nodes use hold just one group, in memory that the next can take
// over.
struct Graph::ItemGroup {
  Index first, count, items;
  const SlotSet& used_outside;
  const float* last_result;  // of the group before
  std::unordered_map<const Slot*, float*> own = {};

  float* data(Recorder& recorder, const SlotPtr& slot) {
    const Index item_floats = slot->bytes / 4 / items;
    if (!slot->hidden() || used_outside.contains(slot.get()))
      return recorder.use(slot) + first * item_floats;
    float*& memory = own[slot.get()];
    if (!memory) memory = recorder.scratch(count * item_floats);
    if (last_result) recorder.map(1, Await{std::exchange(last_result, nullptr), memory});
    return memory;
  }
};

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

Part Graph::place_of(const SlotPtr& slot) const {
  Part place{slot, 0, 0};
  for (auto part = parts.find(slot.get()); part != parts.end();
       part = parts.find(place.whole.get())) {
    const auto& [whole, first_channel, channels] = part->second;
    place = {whole, place.first_channel + first_channel, channels};
  }
  return place;
}

Ports Graph::ports(Recorder& recorder, const Node& node, bool backward, ItemGroup* group) const {
  const auto port = [&](int index, bool wants_gradient) {
    const Value& value = values[index];
    const Part place = place_of(backward && value.saved ? value.saved : value.data);
    float* const data = group ? group->data(recorder, place.whole) : recorder.use(place.whole);
    return Port{
        .shape = group ? Shape{group->count}.followed_by(value.shape.slice(1)) : value.shape,
        .data = data + place.first_channel,
        .diff = recorder.use(value.diff),
        .wants_gradient = wants_gradient,
        .data_channels_last = channels_last.contains(value.data.get()),
        .diff_channels_last = channels_last.contains(value.diff.get()),
        .data_stride = place.whole_channels,
        .rectifier = value.rectifier,
        .gate = value.gate,
        .signs = recorder.use<unsigned char>(value.signs)};
  };
  Ports result{{}, {}, {}, recorder.use(node.workspaces[0])};
  for (size_t i = 1; i < node.workspaces.size(); ++i)
    result.more_workspaces.push_back(recorder.use(node.workspaces[i]));
  for (size_t i = 0; i < node.bottom.size(); ++i) {
    result.bottom.push_back(port(node.bottom[i], node.propagates[i]));
  }
  for (const int top : node.top) result.top.push_back(port(top, false));
  if (node.addend >= 0) {
    const Port addend = port(node.addend, false);
    result.top[0].data_addend = {addend.data, addend.data_channels_last};
  }
  if (node.gradient_addend >= 0) {
    const Port addend = port(node.gradient_addend, false);
    result.bottom[0].diff_addend = {addend.diff, addend.diff_channels_last};
  }
  for (const Parameter& param : node.params) {
    result.param.push_back(
        {param.shape, recorder.use(param.data), recorder.use(param.diff), param.learns});
  }
  return result;
}

void Graph::forward(Recorder& recorder, const Node& node, ItemGroup* group) const {
  if (!node.runs_forward || is_empty(node)) return;
  recorder.begin(node.name, node.place);
  for (const int bottom : node.bottom) {
    const Value& value = values[bottom];
    if (value.saved)
      recorder.copy(value.shape.count(), recorder.use(value.data), recorder.use(value.saved));
  }
  node.op->forward(recorder, ports(recorder, node, false, group));
}

void Graph::forward(Recorder& recorder, const Grouping& grouping) const {
  const auto [first, end, groups] = grouping;
  SlotSet used_outside;
  for (Index i = 0; i < std::ssize(nodes); ++i) {
    if (i >= first && i < end) continue;
    nodes[i].each_value(
        [&](int value) { used_outside.insert(place_of(values[value].data).whole.get()); });
  }
  const Value& result = values[nodes[end - 1].top[0]];
  const Index items = result.shape[0];
  for (Index g = 0; g < groups; ++g) {
    const Index begin = items * g / groups;
    ItemGroup group{begin, items * (g + 1) / groups - begin, items, used_outside,
                    g > 0 ? recorder.use(place_of(result.data).whole) : nullptr};
    for (Index i = first; i < end; ++i) forward(recorder, nodes[i], &group);
  }
}

void Graph::record_forward(Recorder& recorder) const {
  for (const Value& value : values) {
    if (!value.refills_diff) continue;
    recorder.begin("loss weights");
    recorder.fill(value.shape.count(), recorder.use(value.diff), value.loss_weight);
  }
  auto grouping = groupings.begin();
  for (Index i = 0; i < std::ssize(nodes);) {
    if (grouping == groupings.end() || grouping->first_node != i) {
      forward(recorder, nodes[i++]);
    } else {
      forward(recorder, *grouping);
      i = grouping++->end_node;
    }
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
