// Runs a net.
#include "net/net.hpp"

#include <algorithm>

namespace caffe {

// In pieces, each of which ends where the data decide the shapes that follow.
void Net::forward(int first, int last) {
  reshape_splits_before(first, last);
  for (int end = first; end <= last; ++end) {
    if (end < last && !wiring_[end].sizes_vary) continue;
    reshape(first, end);
    runtime_.forward(first, end);
    if (wiring_[end].sizes_vary) trim_tops(end);
    first = end + 1;
  }
}

void Net::backward(int first, int last, bool learns) {
  for (int l = first; l >= last; --l) {
    const LoweredPtr& lowered = runtime_.layer(l);
    const std::string& place = layers_[l]->spec().place;
    require(lowered != nullptr, place, ": it does not fit its bottoms, so it cannot run backward");
    if (const int blob = misfit(l, *lowered); blob >= 0) {
      fail(place, ": blob \"", blob_names_[blob], "\" has become ", blobs_[blob]->shape(),
           " since this layer ran forward. Run it forward again, or leave it out with start=");
    }
  }
  runtime_.backward(first, last, learns);
}

std::vector<float> Net::sum_outputs(Index passes, bool continues) {
  reshape();
  Index count = 0;
  for (const int output : outputs_) count += blobs_[output]->count();
  const auto record = [&](const Graph& graph, Recorder& recorder) {
    graph.record_forward(recorder);
    recorder.begin("test outputs");
    float* sums = recorder.use_variable(output_sums_variable_, count);
    for (const int output : outputs_) {
      const Index size = blobs_[output]->count();
      recorder.add(size, sums, recorder.use_variable(variable(output, Side::kData), size), sums);
      sums += size;
    }
  };
  const BufferPtr sums = output_sums_->at_least(4 * count);
  if (!continues) std::fill_n(sums->write(), count, 0.f);
  runtime_.run({.name = "evaluate", .record = record, .forward = true, .is_whole = true}, passes);
  return {sums->read(), sums->read() + count};
}

void Net::clear_gradients() {
  const auto record = [this](const Graph&, Recorder& recorder) {
    for (const Learnable& learnable : learnables_) {
      const Index count = learnable.blob->count();
      recorder.fill(count, recorder.use_variable(learnable.diff, count), 0);
    }
  };
  runtime_.run({.name = "clear gradients", .record = record});
}

void Net::rewind(Index passes) {
  for (const LayerPtr& layer : layers_) {
    if (!layer->cursor() || passes == 0) continue;
    Int64& own = layer->cursor()->write<Cursor>()->passes;
    own = max(own - passes, 0);
  }
}

void Net::share_weights(int layer, int index, const Blob& owner) {
  Blob& own = *layers_.at(layer)->blobs().at(index);
  require(own.shape() == owner.shape(), layers_[layer]->spec().place, ": blob ", index,
          " has shape ", own.shape(), ", but the one to share has shape ", owner.shape());
  own.data_storage()->replace(owner.data());
}

}  // namespace caffe
