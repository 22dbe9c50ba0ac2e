#include <utility>

#include "graph/passes.hpp"

namespace caffe {

bool separate_versions(Graph& graph) {
  bool changed = false;
  for (auto node = graph.nodes.rbegin(); node != graph.nodes.rend(); ++node) {
    for (size_t i = 0; i < node->bottom.size(); ++i) {
      Value& value = graph.values[node->bottom[i]];
      if (!value.saved || !value.hidden()) continue;
      value.data = std::exchange(value.saved, nullptr);
      // Caffe leaves the top's gradient in place if the layer does not replace it.
      value.diff = node->propagates[i] ? make_buffer(value.shape.count(), true)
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
      if (!top.data->hidden() || top.saved) continue;
      top.data = graph.values[node.bottom[0]].data;
      changed = true;
    }
  }
  return changed;
}

bool choose_layouts(Graph& graph) {
  std::unordered_map<const Buffer*, std::vector<const Buffer*>> tied;
  std::vector<const Buffer*> fixed;
  for (const Node& node : graph.nodes) {
    const OperatorTraits traits = node.op->operator_traits();
    const Buffer* first = nullptr;
    for (const std::vector<int>* side : {&node.bottom, &node.top}) {
      for (const int index : *side) {
        const Value& value = graph.values[index];
        for (const Buffer* buffer : {value.data.get(), value.diff.get()}) {
          graph.channels_last.insert(buffer);
          const bool flexible = traits.any_layout || traits.same_layout;
          if (!flexible || !buffer->hidden() || value.shape.count(2) == 1) fixed.push_back(buffer);
          if (!first) first = buffer;
          if (traits.same_layout) tied[first].push_back(buffer), tied[buffer].push_back(first);
        }
      }
    }
  }
  while (!fixed.empty()) {
    const Buffer* const buffer = fixed.back();
    fixed.pop_back();
    if (!graph.channels_last.erase(buffer)) continue;
    fixed.insert(fixed.end(), tied[buffer].begin(), tied[buffer].end());
  }
  return !graph.channels_last.empty();
}

}  // namespace caffe
