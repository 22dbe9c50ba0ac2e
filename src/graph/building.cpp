#include "graph/building.hpp"

#include <algorithm>
#include <map>

namespace caffe {
namespace {

class Builder {
 public:
  Builder(const std::unordered_set<int>& visible, GraphOptions options, bool backward)
      : visible_(visible), options_(options), backward_(backward) {
    graph_.any_size = options.any_size;
    graph_.is_interrupted = backward && options.purpose != Purpose::kIteration;
  }

  // A node that does nothing stands at each end, for the layers before and after.
  void append(std::span<const LoweredPtr> layers) {
    latest_.clear();
    entry_ = graph_.nodes.size();
    graph_.nodes.push_back(idle_node());
    for (const LoweredPtr& layer : layers) append(*layer);
    Node exit = idle_node();
    for (const auto& [blob, value] : latest_) {
      if (!graph_.values[value].saved) continue;
      exit.name = graph_.nodes.back().name;
      exit.bottom.push_back(value), exit.propagates.push_back(false);
    }
    graph_.nodes.push_back(std::move(exit));
  }

  Graph take() { return std::move(graph_); }

 private:
  static Node idle_node() {
    static const OperatorPtr kIdle = std::make_shared<Operator>();
    return {.name = {},
            .place = {},
            .op = kIdle,
            .bottom = {},
            .top = {},
            .propagates = {},
            .workspaces = {nullptr}};
  }

  SlotPtr slot(int variable, const Shape& shape, bool visible) {
    SlotPtr& slot = slots_[variable];
    if (!slot) slot = std::make_shared<Slot>(Slot{0, visible ? variable : -1});
    slot->bytes = max(slot->bytes, 4 * shape.count());
    return slot;
  }

  // For what a forward pass keeps for the backward pass.
  SlotPtr kept(const BufferPtr& buffer) const {
    if (!buffer) return nullptr;
    return std::make_shared<Slot>(
        Slot{buffer->bytes(), -1, options_.purpose == Purpose::kLiteral ? buffer : nullptr});
  }

  int add_value(const LoweredLayer::End& end, bool given) {
    graph_.values.push_back({
        .shape = end.shape,
        .data = slot(end.data, end.shape, visible_.contains(end.data)),
        .diff = slot(end.diff, end.shape, backward_ && visible_.contains(end.diff)),
        .given = given,
    });
    return latest_[end.diff] = int(graph_.values.size()) - 1;
  }

  void append(const LoweredLayer& layer) {
    Node node{.name = layer.layer->name(),
              .place = layer.layer->spec().place,
              .op = layer.op,
              .bottom = {},
              .top = {},
              .propagates = {},
              .runs_backward = backward_ && layer.runs_backward};
    for (const BufferPtr& buffer : layer.workspaces) node.workspaces.push_back(kept(buffer));
    for (size_t i = 0; i < layer.bottom.size(); ++i) {
      const LoweredLayer::Bottom& bottom = layer.bottom[i];
      if (!latest_.contains(bottom.diff))
        graph_.nodes[entry_].top.push_back(add_value(bottom, true));
      node.bottom.push_back(latest_[bottom.diff]);
      node.propagates.push_back(backward_ && bottom.propagates);
      Value& value = graph_.values[node.bottom.back()];
      value.overwritten = i < layer.top.size() && layer.top[i].diff == bottom.diff;
      if (node.runs_backward && !value.saved) value.saved = kept(layer.saved_bottoms[i]);
    }
    for (size_t i = 0; i < layer.top.size(); ++i) {
      node.top.push_back(add_value(layer.top[i], layer.top[i].given));
      Value& value = graph_.values.back();
      value.loss_weight = layer.top[i].loss_weight;
      if (node.runs_backward) value.saved = kept(layer.saved_tops[i]);
      if (value.loss_weight == 0 || i >= layer.bottom.size() ||
          layer.bottom[i].diff != layer.top[i].diff)
        continue;
      value.refills_diff = true;
      value.diff->variable = layer.top[i].diff;
    }
    for (const LoweredLayer::Parameter& param : layer.params) {
      const bool wanted = options_.learns;
      node.params.push_back({param.shape, slot(param.data, param.shape, true),
                             slot(param.diff, param.shape, wanted), wanted && param.learns});
      node.params.back().data->steady = true;
    }
    graph_.nodes.push_back(std::move(node));
  }

  const std::unordered_set<int>& visible_;
  const GraphOptions options_;
  const bool backward_;
  Graph graph_;
  std::unordered_map<int, SlotPtr> slots_;
  std::map<int, int> latest_;  // each blob's value, by its diff, which no other blob shares
  size_t entry_ = 0;
};

}  // namespace

Graph build_graph(std::span<const LoweredPtr> layers, const std::unordered_set<int>& visible,
                  GraphOptions options) {
  const bool backward = options.purpose != Purpose::kInference &&
                        std::ranges::any_of(layers, &LoweredLayer::runs_backward);
  Builder builder(visible, options, backward);
  if (options.purpose != Purpose::kLiteral) builder.append(layers);
  for (size_t i = 0; options.purpose == Purpose::kLiteral && i < layers.size(); ++i)
    builder.append(layers.subspan(i, 1));
  return builder.take();
}

}  // namespace caffe
