// The passes for nets of batch norms and shortcuts.
#include <ranges>

#include "caffe/ops/convolve.hpp"
#include "caffe/ops/normalise.hpp"
#include "graph/passes.hpp"

namespace caffe {
namespace {

// Makes `first` do the work of `second` too, which reads its top.
void merge(Node& first, Node& second) {
  first.name += "+" + second.name;
  first.top = second.top;
  first.params.insert(first.params.end(), second.params.begin(), second.params.end());
  second.runs_forward = second.runs_backward = false;
}

}  // namespace

bool fuse_scales(Graph& graph) {
  const std::vector<Node*> consumers = graph.consumers();
  for (Node& node : graph.nodes) {
    const Normalise* const normalise = node.as<Normalise>();
    if (!normalise || !normalise->can_take_scale() || !graph.values[node.top[0]].hidden()) continue;
    Node* const scale = consumers[node.top[0]];
    if (!scale || !scale->op->operator_traits().scales_channels) continue;
    if (node.runs_backward && !scale->propagates[0]) continue;
    // The Scale's gradient would come from the batch norm's bottom, and not from its own.
    if (const Value& bottom = graph.values[node.bottom[0]];
        !bottom.saved && graph.is_interrupted && !graph.is_stable(bottom))
      continue;
    node.runs_backward = scale->runs_backward;
    merge(node, *scale);
  }
  return graph.drop_idle_nodes();
}

bool fold_for_inference(Graph& graph) {
  bool changed = false;
  const std::vector<Node*> consumers = graph.consumers();
  for (Node& node : graph.nodes) {
    if (!plain_convolution(&node) || node.runs_backward) continue;
    const auto next = [&]() -> Node* {
      Node* const reader = graph.values[node.top[0]].hidden() ? consumers[node.top[0]] : nullptr;
      return reader && !reader->runs_backward ? reader : nullptr;
    };
    Convolve convolution = *node.as<Convolve>();
    convolution.only_infers = true;
    const int params = int(node.params.size());
    OperatorPtr normalising = next() ? next()->op : nullptr;
    const auto* normalise = dynamic_cast<const Normalise*>(normalising.get());
    if (normalise && !normalise->settings.uses_stored) normalise = nullptr;
    if (normalise) merge(node, *next());
    if (next() && next()->op->operator_traits().leaks_channels &&
        !convolution.shape.filter.quaternion) {
      convolution.has_slopes = true;
      merge(node, *next());
    }
    node.op =
        normalise ? normalise->after(convolution, params) : std::make_shared<Convolve>(convolution);
    changed |= normalise || convolution.has_slopes;
  }
  graph.drop_idle_nodes();
  return changed;
}

bool fuse_sums(Graph& graph) {
  std::vector<Node*> producers(graph.values.size());
  std::vector<std::pair<Value*, const Value*>> gradients;
  for (Node& sum : graph.nodes) {
    for (const int top : sum.top) producers[top] = &sum;
    if (!sum.op->operator_traits().adds_bottoms || sum.bottom.size() != 2) continue;
    const int later = producers[sum.bottom[1]] > producers[sum.bottom[0]];
    Node& producer = *producers[sum.bottom[later]];
    Value& addend = graph.values[sum.bottom[!later]];
    if (!producer.absorbs() || producer.addend >= 0 || !addend.hidden() ||
        !graph.values[sum.bottom[later]].hidden() ||
        producer.runs_backward != sum.propagates[later])
      continue;
    producer.addend = sum.bottom[!later];
    if (sum.propagates[!later]) gradients.emplace_back(&addend, &graph.values[sum.top[0]]);
    producers[sum.top[0]] = &producer;
    merge(producer, sum);
  }
  // Last first, since one sum may be the addend of another.
  for (const auto& [addend, total] : std::views::reverse(gradients)) addend->diff = total->diff;
  return graph.drop_idle_nodes();
}

bool fuse_gradient_sums(Graph& graph) {
  bool changed = false;
  std::vector<Node*> consumers = graph.consumers();
  for (Node& node : graph.nodes) {
    if (node.addend >= 0) consumers[node.addend] = &node;
  }
  for (Node& split : graph.nodes) {
    if (!split.op->operator_traits().copies_data || split.top.size() != 2) continue;
    Node *const first = consumers[split.top[0]], *const second = consumers[split.top[1]];
    if (!first || !second || !split.propagates[0]) continue;
    // The reader that comes first is the last to run backward.
    const int own = second < first || (second == first && first->addend == split.top[0]);
    Node& reader = *consumers[split.top[own]];
    if (!reader.absorbs() || reader.bottom != std::vector{split.top[own]} ||
        !reader.propagates[0] ||
        !graph.can_read_instead(graph.values[split.bottom[0]], graph.values[split.top[own]]))
      continue;
    reader.bottom[0] = split.bottom[0];
    reader.gradient_addend = split.top[!own];
    split.top = {split.top[!own]};
    split.runs_backward = false;
    changed = true;
  }
  return changed;
}

}  // namespace caffe
