#include <utility>

#include "caffe/ops/convolve.hpp"
#include "caffe/ops/embed_channels.hpp"
#include "caffe/ops/pool.hpp"
#include "caffe/ops/rectify.hpp"
#include "graph/passes.hpp"

namespace caffe {
namespace {

// Makes `consumer` read the bottom of `skipped`.
void bypass(Node& skipped, Node& consumer) {
  consumer.bottom[0] = skipped.bottom[0];
  consumer.propagates[0] = consumer.propagates[0] && skipped.propagates[0];
  skipped.runs_forward = skipped.runs_backward = false;
}

// True if every window is whole and moves by more than one pixel.
bool commutes(const Axis& convolution, const Axis& pooling) {
  return convolution.stride == 1 && pooling.stride > 1 && pooling.pad == 0 &&
         (pooling.output - 1) * pooling.stride + pooling.kernel <= pooling.input;
}

// Rewrites one axis of the convolution, and returns that of the box filter which now precedes it.
Axis absorb_stride(Axis& convolution, const Axis& pooling) {
  const Index filtered = convolution.input + 2 * convolution.pad - pooling.kernel + 1;
  const Axis box{convolution.input, filtered, pooling.kernel, 1, convolution.pad};
  convolution = {filtered, pooling.output,      convolution.kernel, pooling.stride,
                 0,        convolution.dilation};
  return box;
}

}  // namespace

const Convolve* plain_convolution(const Node* node) {
  const Convolve* const op = node ? node->as<Convolve>() : nullptr;
  return op && op->channels_on_axis_1 && !op->shape.window.transposed && node->bottom.size() == 1
             ? op
             : nullptr;
}

bool skip_zero_components(Graph& graph, const Backend& backend) {
  bool changed = false;
  const std::vector<Node*> consumers = graph.consumers();
  for (Node& node : graph.nodes) {
    const EmbedChannels* const embedding = node.as<EmbedChannels>();
    if (!embedding || embedding->luminance || !graph.values[node.top[0]].hidden()) continue;
    Node* const consumer = consumers[node.top[0]];
    const Convolve* const convolution = plain_convolution(consumer);
    if (!convolution || convolution->shape.groups != 1) continue;
    // Three real channels take 12 multiplications where a whole quaternion takes 8. Tensor cores
    // have those to spare; a CPU does not.
    const Index channels = graph.values[node.bottom[0]].shape[1];
    if (channels > 2 && convolution->shape.filter.quaternion && !backend.is_gpu()) continue;

    const auto narrowed = std::make_shared<Convolve>(*convolution);
    narrowed->shape.inputs = channels;
    narrowed->shape.filter.first_channel = embedding->first;
    narrowed->shape.filter.channel_step = embedding->step;
    consumer->op = narrowed;
    changed = true;
    const Value& image = graph.values[node.bottom[0]];
    if (graph.is_stable(image)) {
      bypass(node, *consumer);
      continue;
    }
    // The backward pass needs a copy of the image, which a rectifier of slope 1 makes.
    node.op = std::make_shared<Rectify>(Rectifier{Rectifier::kEachComponent, 1});
    graph.values[node.top[0]] = {image.shape, hidden_slot(image.shape.count()),
                                 hidden_slot(image.shape.count())};
  }
  graph.drop_idle_nodes();
  return changed;
}

bool skip_flatten(Graph& graph) {
  const std::vector<Node*> consumers = graph.consumers();
  for (Node& node : graph.nodes) {
    if (!node.op->operator_traits().copies_data || node.top.size() != 1) continue;
    Node* const consumer = consumers[node.top[0]];
    const Convolve* const product = plain_convolution(consumer);
    const Value &bottom = graph.values[node.bottom[0]], &top = graph.values[node.top[0]];
    if (!product || !graph.can_read_instead(bottom, top)) continue;
    const Shape& shape = bottom.shape;
    const auto [channels, pixels] = product->input();
    if (shape.size_or_one(1) == channels && shape.count(2) == pixels) bypass(node, *consumer);
  }
  return graph.drop_idle_nodes();
}

bool commute_average_pooling(Graph& graph) {
  if (graph.any_size) return false;  // only some sizes allow it
  bool changed = false;
  const std::vector<Node*> consumers = graph.consumers();
  for (Node& first : graph.nodes) {
    const Convolve* const convolution = plain_convolution(&first);
    if (!convolution) continue;
    Node* const second = consumers[first.top[0]];
    const Pool* const pool = second ? second->as<Pool>() : nullptr;
    if (!pool || pool->method != Pool::Method::kAverage) continue;
    if (!graph.values[first.top[0]].hidden() || first.runs_backward != second->propagates[0])
      continue;

    if (!graph.is_stable(graph.values[first.bottom[0]])) continue;

    const auto strided = std::make_shared<Convolve>(*convolution);
    auto& axes = strided->shape.window.axes;
    if (!commutes(axes[1], pool->rows) || !commutes(axes[2], pool->columns)) continue;
    const Axis rows = absorb_stride(axes[1], pool->rows);
    const Axis columns = absorb_stride(axes[2], pool->columns);
    const Shape shape{strided->shape.items, strided->input().channels, rows.output, columns.output};

    // The two nodes trade places, and the value between them becomes the filtered input.
    graph.values[first.top[0]] = {shape, hidden_slot(shape.count()), hidden_slot(shape.count())};
    second->name = first.name + "+" + second->name;
    second->op = strided;
    second->params = std::exchange(first.params, {});
    second->propagates = first.propagates;
    second->runs_backward = first.runs_backward;
    first.name += " box filter";
    first.op = std::make_shared<Pool>(Pool::Method::kAverage, rows, columns, shape.count(0, 2));
    first.runs_backward = first.propagates[0];
    changed = true;
  }
  return changed;
}

bool fuse_rectifiers(Graph& graph) {
  bool changed = false;
  const std::vector<Node*> consumers = graph.consumers();
  const auto absorbs = [](const Node* node) { return node && node->absorbs(); };
  std::vector<Node*> producers(graph.values.size());
  for (Node& node : graph.nodes) {
    for (const int top : node.top) producers[top] = &node;
    const Rectify* const op = node.as<Rectify>();
    if (!op || !op->rectifier.output_shows_gate()) continue;
    Value &before = graph.values[node.bottom[0]], &after = graph.values[node.top[0]];

    Node* const producer = producers[node.bottom[0]];
    if (absorbs(producer) && before.data->hidden() && after.loss_weight == 0) {
      before.data = after.data;
      before.rectifier = op->rectifier;
      producer->name += "+" + node.name;
      node.runs_forward = false;
      changed = true;
    }

    const Node* const consumer = consumers[node.top[0]];
    if (absorbs(consumer) && (before.diff == after.diff || after.diff->hidden()) &&
        node.propagates[0] && consumer->propagates[0]) {
      after.diff = before.diff;
      after.gate = op->rectifier;
      node.runs_backward = false;
      changed = true;
      // Pooling's gradient has no other use for the activations, which can then be let go.
      if (!node.runs_forward && consumer->as<Pool>() && after.data->hidden() &&
          op->rectifier.ceiling == 0) {
        const Index quads = after.shape[0] * after.shape.count(2) * ceil_div(after.shape[1], 4);
        before.signs = after.signs = hidden_slot(quads);
      }
    }
  }
  graph.drop_idle_nodes();
  return changed;
}

}  // namespace caffe
