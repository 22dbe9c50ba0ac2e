// Keeps the shapes of a net's blobs, and its layers as the runtime sees them, up to date.
#include <algorithm>

#include "caffe/varying_size.hpp"
#include "net/net.hpp"

namespace caffe {
namespace {

std::vector<BufferPtr> state_of(const Layer& layer) {
  std::vector<BufferPtr> buffers = layer.state();
  if (layer.cursor()) buffers.push_back(layer.cursor());
  std::ranges::copy(layer.read_ahead(), std::back_inserter(buffers));
  return buffers;
}

}  // namespace

Blobs Net::select(const std::vector<int>& indices) const {
  Blobs selected;
  for (const int index : indices) selected.push_back(blobs_[index]);
  return selected;
}

int Net::misfit(int layer, const LoweredLayer& lowered) const {
  const Wiring& wiring = wiring_[layer];
  for (size_t i = 0; i < wiring.bottom.size(); ++i) {
    if (blobs_[wiring.bottom[i]]->shape() != lowered.bottom[i].shape) return wiring.bottom[i];
  }
  for (size_t i = 0; !wiring.sizes_vary && i < wiring.top.size(); ++i) {
    if (blobs_[wiring.top[i]]->shape() != lowered.top[i].shape) return wiring.top[i];
  }
  return -1;
}

void Net::reshape_blob(int blob, const Shape& shape) {
  shape.validate();
  runtime_.variables().store({variable(blob, Side::kData)});
  runtime_.variables()[variable(blob, Side::kData)].source = nullptr;
  runtime_.variables().make_blank(variable(blob, Side::kDiff));
  blobs_[blob]->reshape(shape);
}

// A blob may mean something else in the same shape, so all layers after a change are asked.
void Net::reshape(int first, int last) {
  bool changed = false;
  for (int l = first; l <= last; ++l) {
    const LoweredPtr& lowered = runtime_.layer(l);
    changed |= layers_[l]->needs_reshape() || !lowered || misfit(l, *lowered) >= 0;
    if (changed) reshape_layer(l);
  }
}

void Net::reshape_splits_before(int first, int last) {
  for (int l = first; first > 0 && l <= last; ++l) {
    for (const int bottom : wiring_[l].bottom) {
      const int split = splits_[bottom];
      if (split < 0 || split >= first) continue;
      const LoweredPtr& lowered = runtime_.layer(split);
      if (!lowered || blobs_[wiring_[split].bottom[0]]->shape() != lowered->bottom[0].shape)
        reshape_layer(split);
    }
  }
}

void Net::reshape_layer(int l) {
  const Wiring& wiring = wiring_[l];
  const Blobs top = select(wiring.top);
  std::vector<Shape> before;
  for (const BlobPtr& blob : top) before.push_back(blob->shape());
  const auto forget_changed_tops = [&] {
    for (size_t i = 0; i < top.size(); ++i) {
      if (top[i]->shape() == before[i]) continue;
      const LoweredLayer::Top& own = lowerings_[l].pattern.top[i];
      if (!own.shares_data) runtime_.variables().make_blank(own.data);
      runtime_.variables().make_blank(own.diff);
    }
  };
  try {
    at_place(layers_[l]->spec().place, [&] { layers_[l]->reshape(select(wiring.bottom), top); });
  } catch (...) {
    forget_changed_tops();
    runtime_.set_layer(l, nullptr);
    throw;
  }
  forget_changed_tops();
  const LoweredPtr lowered = lower(l);
  if (lowered == runtime_.layer(l)) return;
  for (size_t i = 0; i < top.size(); ++i) {
    const float weight = wiring.loss_weights[i];
    if (weight != 0) std::fill_n(top[i]->diff()->write(), top[i]->count(), weight);
  }
  runtime_.set_layer(l, lowered);
}

// The layer stays lowered for the largest sizes, so the plan that leads up to it stays too.
void Net::trim_tops(int l) {
  const Blobs top = select(wiring_[l].top);
  const Shape before = top[0]->shape();
  static_cast<const VaryingSizeLayer&>(*layers_[l]).trim(top);
  if (top[0]->shape() == before) return;
  for (const int blob : wiring_[l].top)
    runtime_.variables().make_blank(variable(blob, Side::kDiff));
}

LoweredPtr Net::lower(int l) {
  const Layer& layer = *layers_[l];
  const Wiring& wiring = wiring_[l];
  auto& [pattern, known] = lowerings_[l];
  std::vector<BufferPtr> state = state_of(layer);
  std::erase_if(known, [](const auto& entry) { return entry.expired(); });
  for (const auto& entry : known) {
    const LoweredPtr lowered = entry.lock();
    if (misfit(l, *lowered) < 0 && lowered->state == state) return lowered;
  }

  const auto lowered = std::make_shared<LoweredLayer>(pattern);
  lowered->op = layer.lower();
  lowered->state = std::move(state);
  const OperatorTraits traits = lowered->op->operator_traits();
  lowered->workspaces = {traits.workspace ? make_buffer(traits.workspace) : nullptr};
  for (const Index floats : traits.more_workspaces)
    lowered->workspaces.push_back(make_buffer(floats));
  const auto copy_of = [&](const Shape& shape, bool overwritten) {
    return overwritten && wiring.needs_backward ? make_buffer(shape.count()) : nullptr;
  };
  for (size_t i = 0; i < wiring.bottom.size(); ++i) {
    const Shape& shape = lowered->bottom[i].shape = blobs_[wiring.bottom[i]]->shape();
    lowered->saved_bottoms.push_back(
        copy_of(shape, i < wiring.top.size() && wiring.top[i] == wiring.bottom[i]));
  }
  for (size_t i = 0; i < wiring.top.size(); ++i) {
    const Shape& shape = lowered->top[i].shape = blobs_[wiring.top[i]]->shape();
    lowered->saved_tops.push_back(copy_of(shape, lowered->top[i].overwritten));
  }
  known.push_back(lowered);
  return lowered;
}

}  // namespace caffe
