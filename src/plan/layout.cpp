#include "plan/passes.hpp"

namespace caffe {

void share_copies(Graph& graph) {
  for (const Node& node : graph.nodes) {
    if (!node.op->operator_traits().copies_data) continue;
    for (const int index : node.top) {
      Value& top = graph.values[index];
      if (top.data->hidden() && !top.saved) top.data = graph.values[node.bottom[0]].data;
    }
  }
}

void choose_layouts(Graph& graph) {
  BufferSet fixed;
  for (const Node& node : graph.nodes) {
    const bool any_layout = node.op->operator_traits().any_layout;
    for (const std::vector<int>* side : {&node.bottom, &node.top}) {
      for (const int index : *side) {
        const Value& value = graph.values[index];
        for (const Buffer* buffer : {value.data.get(), value.diff.get()}) {
          const bool movable = any_layout && buffer->hidden() && value.shape.count(2) > 1;
          (movable ? graph.channels_last : fixed).insert(buffer);
        }
      }
    }
  }
  for (const Buffer* buffer : fixed) graph.channels_last.erase(buffer);
}

}  // namespace caffe
