#include "caffe/layer.hpp"

namespace caffe {
namespace {

std::map<std::string, LayerPtr (*)()>& registry() {
  static std::map<std::string, LayerPtr (*)()> layers;
  return layers;
}

LayerPtr blank_layer(const std::string& type) {
  const auto entry = registry().find(type);
  require(entry != registry().end(), "unknown layer type \"", type, '"');
  return entry->second();
}

}  // namespace

bool register_layer(const std::string& type, LayerPtr (*create)()) {
  return registry().emplace(type, create).second;
}

std::vector<std::string> layer_types() {
  std::vector<std::string> types;
  for (const auto& [type, create] : registry()) types.push_back(type);
  return types;
}

TypeTraits traits_of_type(const std::string& type) { return blank_layer(type)->type_traits(); }

LayerPtr create_layer(LayerSpec spec, Phase phase, Random random) {
  LayerPtr layer = blank_layer(spec.params.string("type"));
  if (spec.params.has("phase")) {
    phase = spec.params.string("phase") == "TRAIN" ? Phase::kTrain : Phase::kTest;
  }
  layer->spec_ = std::make_shared<LayerSpec>(std::move(spec));
  layer->phase_ = phase;
  layer->random_ = random;
  return layer;
}

Blob& Layer::add_blob(const Shape& shape) {
  Blob& blob = *blobs_.emplace_back(std::make_shared<Blob>(shape));
  blob.reveal();
  return blob;
}

void Layer::create_cursor() {
  cursor_ = make_buffer<Cursor>(1);
  cursor_->write<Cursor>()->seed = draw_random().state;
}

}  // namespace caffe
