// The passes for graphs in which nothing runs backward, on the CPU.
#include <algorithm>

#include "backend/cpu/real_products.hpp"
#include "caffe/ops/pool.hpp"
#include "caffe/ops/rectify.hpp"
#include "graph/passes.hpp"

namespace caffe {
namespace {

bool only_infers(const Graph& graph, const Backend& backend) {
  return !backend.is_gpu() && std::ranges::none_of(graph.nodes, &Node::runs_backward);
}

class MaxPoolWithoutWinners final : public Pool {
 public:
  explicit MaxPoolWithoutWinners(const Pool& pool) : Pool(pool) {}

  OperatorTraits operator_traits() const override {
    OperatorTraits traits = Pool::operator_traits();
    traits.by_item = true;
    return traits;
  }

  void forward(Recorder& recorder, const Ports& ports) const override {
    const Port& bottom = ports.bottom[0];
    if (!cpu::record_max_pool(recorder, bottom.shape[0], rows, columns, bottom.read_data(),
                              ports.top[0].write_data()))
      Pool::forward(recorder, ports);
  }
};

// Whether a node would find the slot's values at any stride between pixels.
bool takes_any_stride(const Graph& graph, const Node& node, const Slot* slot) {
  const OperatorTraits traits = node.op->operator_traits();
  const auto is_it = [&](int value) { return graph.values[value].data.get() == slot; };
  if (node.addend >= 0 && (is_it(node.addend) || is_it(node.top[0]))) return false;
  if (traits.copies_data) {
    return is_it(node.bottom[0]) && std::ranges::all_of(node.top, [&](int top) {
             return is_it(top) && graph.values[top].shape == graph.values[node.bottom[0]].shape;
           });
  }
  return traits.absorbs_rectifiers || traits.joins_channels || node.as<Rectify>();
}

}  // namespace

bool forget_winners(Graph& graph, const Backend& backend) {
  bool changed = false;
  for (Node& node : graph.nodes) {
    const Pool* const pool = node.as<Pool>();
    if (backend.is_gpu() || !pool || pool->method != Pool::Method::kMax || node.runs_backward ||
        node.top.size() > 1 || graph.values[node.bottom[0]].shape.size() != 4)
      continue;
    node.op = std::make_shared<MaxPoolWithoutWinners>(*pool);
    changed = true;
  }
  return changed;
}

bool join_in_place(Graph& graph, const Backend& backend) {
  if (!only_infers(graph, backend)) return false;
  std::unordered_map<const Slot*, std::vector<const Node*>> users;
  for (const Node& node : graph.nodes) {
    node.each_value([&](int value) { users[graph.values[value].data.get()].push_back(&node); });
  }
  for (const Node& join : graph.nodes) {
    if (!join.op->operator_traits().joins_channels) continue;
    const Value& whole = graph.values[join.top[0]];
    Index first = 0;
    for (const int bottom : join.bottom) {
      const Value& part = graph.values[bottom];
      const Slot* const slot = part.data.get();
      const auto suits = [&](const Node* node) { return takes_any_stride(graph, *node, slot); };
      if (graph.channels_last.contains(slot) && std::ranges::all_of(users[slot], suits))
        graph.parts.try_emplace(slot, whole.data, first, whole.shape[1]);
      first += part.shape[1];
    }
  }
  return !graph.parts.empty();
}

bool group_items(Graph& graph, const Backend& backend) {
  if (!only_infers(graph, backend)) return false;
  // What a layer's bottoms and tops may take up and still pass through the last-level cache.
  constexpr Index kFloatsForThread = 1 << 20, kSpread = 4;
  const Index budget = kFloatsForThread * (backend.cached_bytes() > 0 ? cpu_threads() : 1);
  const auto items_of = [&](const Node& node) {
    const Index items = node.top.empty() ? 0 : graph.values[node.top[0]].shape.count(0, 1);
    const Pool* const pool = node.as<Pool>();
    bool suits =
        node.op->operator_traits().by_item || (pool && pool->method == Pool::Method::kAverage);
    node.each_value([&](int index) {
      const Value& value = graph.values[index];
      suits &= !value.saved && value.shape.size() > 1 && value.shape[0] == items;
    });
    return suits ? items : 0;
  };
  const auto fitting = [&](const Node& node) {
    Index floats = 1;
    if (!node.op->operator_traits().copies_data)
      node.each_value([&](int value) { floats += graph.values[value].shape.count(1); });
    return max(budget / floats, 1);
  };
  const Index count = std::ssize(graph.nodes);
  for (Index first = 0, end; first < count; first = max(end, first + 1)) {
    const Index items = items_of(graph.nodes[first]);
    Index size = items;
    for (end = first; end < count && items > 1 && items_of(graph.nodes[end]) == items; ++end)
      size = min(size, fitting(graph.nodes[end]));
    if (size >= items) continue;
    // Later layers have less data and more weights, which larger groups fetch less often.
    while (fitting(graph.nodes[end - 1]) >= min(kSpread * size, items)) --end;
    if (end - first > 1) graph.groupings.push_back({first, end, ceil_div(items, size)});
  }
  return !graph.groupings.empty();
}

}  // namespace caffe
