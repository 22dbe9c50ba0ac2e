#include <utility>

#include "graph/passes.hpp"

namespace caffe {

bool separate_versions(Graph& graph) {
  bool changed = false;
  for (auto node = graph.nodes.rbegin(); node != graph.nodes.rend(); ++node) {
    for (size_t i = 0; i < node->bottom.size(); ++i) {
      Value& value = graph.values[node->bottom[i]];
      if (!value.overwritten || value.given) continue;
      value.data = hidden_slot(value.shape.count());
      value.saved = nullptr;
      // Caffe leaves the top's gradient in place if the layer does not replace it.
      if (value.diff->hidden())
        value.diff = node->propagates[i] ? hidden_slot(value.shape.count())
                                         : graph.values[node->top[i]].diff;
      changed = true;
    }
  }
  return changed;
}

bool share_copies(Graph& graph) {
  bool changed = false;
  for (const Node& node : graph.nodes) {
    if (!node.op->operator_traits().copies_data) continue;
    for (const int index : node.top) {
      Value& top = graph.values[index];
      const Value& bottom = graph.values[node.bottom[0]];
      if (!top.data->hidden() || top.data == bottom.data || !graph.is_stable(bottom)) continue;
      top.data = bottom.data;
      changed = true;
    }
  }
  return changed;
}

bool choose_layouts(Graph& graph) {
  std::unordered_map<const Slot*, std::vector<const Slot*>> tied;
  std::vector<const Slot*> fixed;
  for (const Node& node : graph.nodes) {
    const OperatorTraits traits = node.op->operator_traits();
    const Slot* first = nullptr;
    for (const std::vector<int>* side : {&node.bottom, &node.top}) {
      for (const int index : *side) {
        const Value& value = graph.values[index];
        for (const Slot* slot : {value.data.get(), value.diff.get()}) {
          graph.channels_last.insert(slot);
          const bool flexible = traits.any_layout || traits.same_layout;
          if (!flexible || !slot->hidden() || value.shape.count(2) == 1) fixed.push_back(slot);
          if (!first) first = slot;
          if (traits.same_layout) tied[first].push_back(slot), tied[slot].push_back(first);
        }
      }
    }
  }
  while (!fixed.empty()) {
    const Slot* const slot = fixed.back();
    fixed.pop_back();
    if (!graph.channels_last.erase(slot)) continue;
    fixed.insert(fixed.end(), tied[slot].begin(), tied[slot].end());
  }
  return !graph.channels_last.empty();
}

}  // namespace caffe
