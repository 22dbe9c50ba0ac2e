// Runs a net: keeps shapes and the plan's graph up to date.
#include "net/net.hpp"

#include <algorithm>

namespace caffe {

Blobs Net::select(const std::vector<int>& indices) const {
  Blobs selected;
  for (const int index : indices) selected.push_back(blobs_[index]);
  return selected;
}

Executor& Net::executor(int layers) {
  const auto unchanged = [&](const BlobPtr& blob, const Shape& shape) {
    return blob->shape() == shape;
  };
  layers = min(layers, std::ssize(layers_));
  if (layers > planned_layers_ || !std::ranges::equal(blobs_, planned_shapes_, unchanged))
    reshape(layers);
  return executor_;
}

void Net::reshape(int layers) {
  planned_layers_ = 0;
  for (int l = 0; l < layers; ++l) {
    const Blobs top = select(wiring_[l].top);
    at_place(layers_[l]->spec().place,
             [&] { layers_[l]->reshape(select(wiring_[l].bottom), top); });
    for (size_t i = 0; i < top.size(); ++i) {
      const float weight = wiring_[l].loss_weights[i];
      if (weight != 0) std::fill_n(top[i]->diff()->write(), top[i]->count(), weight);
    }
  }
  Index outputs = 0;
  for (const int output : outputs_) outputs += blobs_[output]->count();
  output_sums_ = make_buffer(outputs);
  executor_.load(build_graph(layers), layers_);
  planned_layers_ = layers;
  planned_shapes_.clear();
  for (const BlobPtr& blob : blobs_) planned_shapes_.push_back(blob->shape());
}

Graph Net::build_graph(int layers) {
  // These outlive the graph, which may be rebuilt between a forward and a backward pass.
  const auto reserve = [&](int layer, int slot, Index floats) {
    BufferPtr& buffer = private_buffers_[{layer, slot}];
    if (!buffer || buffer->bytes() != 4 * floats) buffer = make_buffer(floats, true);
    return buffer;
  };
  Graph graph;
  std::vector<int> latest(blobs_.size(), -1);
  for (int l = 0; l < layers; ++l) {
    const Layer& layer = *layers_[l];
    const Wiring& wiring = wiring_[l];
    Node node{layer.name(), layer.spec().place, layer.lower(), {}, {}, wiring.propagates};
    node.runs_backward = wiring.needs_backward;
    const OperatorTraits traits = node.op->operator_traits();
    node.workspaces = {traits.workspace ? reserve(l, -1, traits.workspace) : nullptr};
    for (const Index floats : traits.more_workspaces) {
      node.workspaces.push_back(reserve(l, -1 - int(node.workspaces.size()), floats));
    }
    for (const int bottom : wiring.bottom) node.bottom.push_back(latest[bottom]);
    for (size_t i = 0; i < wiring.top.size(); ++i) {
      const Blob& blob = *blobs_[wiring.top[i]];
      int& value = latest[wiring.top[i]];
      if (value >= 0) graph.values[value].saved = reserve(l, int(i), blob.count());
      value = int(graph.values.size());
      graph.values.push_back({blob.shape(), blob.data(), blob.diff(), {}, wiring.loss_weights[i]});
      node.top.push_back(value);
    }
    for (size_t i = 0; i < wiring.learnables.size(); ++i) {
      const Blob& blob = *layer.blobs()[i];
      const bool learns = options_.force_backward || learnables_[wiring.learnables[i]].lr_mult != 0;
      node.params.push_back({blob.shape(), blob.data(), blob.diff(), learns});
    }
    graph.nodes.push_back(std::move(node));
  }
  return graph;
}

void Net::forward(int first, int last) {
  for (int l = first; l <= last; ++l) {
    if (layers_[l]->needs_reshape()) planned_layers_ = 0;
  }
  if (first == 0 && last + 1 == std::ssize(layers_)) return executor().forward();
  executor(last + 1).run_range(first, last, false);
}

void Net::backward(int first, int last) {
  if (last == 0 && first + 1 == std::ssize(layers_)) return executor().backward();
  executor().run_range(first, last, true);
}

std::vector<float> Net::evaluate(Index passes) {
  const auto record = [this](const Plan& plan, Recorder& recorder) {
    plan.record_forward(recorder);
    recorder.begin("test outputs");
    float* sums = recorder.use(output_sums_);
    for (const Blobs outputs = select(outputs_); const BlobPtr& output : outputs) {
      recorder.add(output->count(), sums, recorder.use(output->data()), sums);
      sums += output->count();
    }
  };
  Executor& ready = executor();
  const Index count = output_sums_->bytes() / 4;
  std::fill_n(output_sums_->write(), count, 0.f);
  ready.run({"evaluate", true, false, 1, record, true}, passes);
  std::vector<float> means(output_sums_->read(), output_sums_->read() + count);
  for (float& mean : means) mean /= float(passes);
  return means;
}

void Net::clear_gradients() {
  executor(0).run({"clear gradients", false, false, 1, [this](const Plan&, Recorder& recorder) {
                     for (const Learnable& learnable : learnables_) {
                       recorder.fill(learnable.blob->count(), recorder.use(learnable.blob->diff()),
                                     0);
                     }
                   }});
}

void Net::rewind(Index passes) {
  for (const LayerPtr& layer : layers_) {
    if (!layer->cursor() || passes == 0) continue;
    Int64& own = layer->cursor()->write<Cursor>()->passes;
    own = max(own - passes, 0);
  }
}

void Net::share_weights(int layer, const Layer& owner) {
  const Blobs& own = layers_[layer]->blobs();
  at_place(layers_[layer]->spec().place, [&] {
    require(own.size() == owner.blobs().size(), "it has ", own.size(),
            " blobs, but the layer to share them with has ", owner.blobs().size());
    for (size_t i = 0; i < own.size(); ++i) {
      const Blob& source = *owner.blobs()[i];
      require(own[i]->shape() == source.shape(), "blob ", i, " has shape ", own[i]->shape(),
              ", but the one to share has shape ", source.shape());
      if (own[i]->data() != source.data()) planned_layers_ = 0;
      own[i]->share_data(source);
    }
  });
}

}  // namespace caffe
