// Builds a net from its description: blobs, parameters and what the backward pass needs.
#include <algorithm>

#include "caffe/varying_size.hpp"
#include "net/net.hpp"

namespace caffe {
namespace {

void check_arity(const Layer& layer, const char* side, int count, Arity arity) {
  if (count >= arity.least && count <= arity.most) return;
  const std::string expected = arity.least == arity.most   ? text(arity.least)
                               : arity.most == Arity::kAny ? text("at least ", arity.least)
                                                           : text(arity.least, " to ", arity.most);
  fail(layer.type(), " takes ", expected, ' ', side, expected.ends_with('1') ? "" : "s", ", not ",
       count);
}

// Takes a multiplier that a later user of a shared parameter states.
void merge_multiplier(const char* field, const Params& owner, const Params& user, float& value) {
  if (!user.has(field)) return;
  require(!owner.has(field) || owner.real(field) == user.real(field), "shared parameter \"",
          user.string("name"), "\" has ", field, ' ', user.real(field), " here and ", value,
          " where it first appears");
  value = user.real(field);
}

}  // namespace

Net::Net(std::vector<LayerSpec> specs, NetOptions options)
    : options_(std::move(options)),
      runtime_(options_.backend, options_.optimise, int(specs.size())) {
  std::map<std::string, int> available;
  for (LayerSpec& spec : specs) {
    const std::string place = spec.place;
    at_place(place, [&] { add_layer(std::move(spec), available); });
  }
  for (const auto& [name, blob] : available) {
    outputs_.push_back(blob);
    blobs_[blob]->reveal();
  }
  find_backward_layers();
  link_layers();
  number_variables();
  reshape();
}

void Net::add_layer(LayerSpec spec, std::map<std::string, int>& available) {
  const Random random = Random{options_.seed}.fork(layers_.size());
  Layer& layer = *layers_.emplace_back(create_layer(std::move(spec), options_.phase, random));
  Wiring& wiring = wiring_.emplace_back();
  connect(layer, wiring, available);
  const Blobs bottom = select(wiring.bottom), top = select(wiring.top);
  try {
    layer.setup(bottom, top);
    layer.reshape(bottom, top);
  } catch (const Error& error) {
    for (size_t l = 0; l + 1 < layers_.size(); ++l) {
      for (const int blob : wiring_[l].top) {
        if (blobs_[blob]->is_shaped() || !std::ranges::count(wiring.bottom, blob)) continue;
        fail(error.what(), ". Layer \"", layers_[l]->name(), "\" has left its top \"",
             blob_names_[blob], "\" without a shape");
      }
    }
    throw;
  }
  LoweredLayer& pattern = lowerings_.emplace_back().pattern;
  pattern.layer = layers_.back();
  pattern.sizes_vary = wiring.sizes_vary = dynamic_cast<VaryingSizeLayer*>(&layer) != nullptr;
  for (const BlobPtr& blob : top) {
    // A layer that works in place on a given blob computes it.
    const bool is_new = !std::ranges::count(bottom, blob);
    pattern.top.emplace_back().given =
        blob->data_storage()->pinned && (is_new || layer.spec().host.setup);
  }
  register_parameters(layer, wiring);

  const Params& params = layer.params();
  const int weights = params.size("loss_weight");
  require(weights == 0 || weights == std::ssize(top), "there are ", weights,
          " loss_weight values for ", top.size(), " tops");
  for (int i = 0; i < std::ssize(top); ++i) {
    const float weight = weights ? params.real("loss_weight", i) : layer.traits().loss && i == 0;
    wiring.loss_weights.push_back(weight);
    if (weight != 0) top[i]->reveal();
  }
}

void Net::connect(const Layer& layer, Wiring& wiring, std::map<std::string, int>& available) {
  const Params& params = layer.params();
  const LayerTraits traits = layer.traits();
  const auto add_top = [&](const std::string& name) {
    wiring.top.push_back(int(blobs_.size()));
    blobs_.push_back(std::make_shared<Blob>());
    blob_names_.push_back(name);
  };

  check_arity(layer, "bottom", params.size("bottom"), traits.bottoms);
  for (int i = 0; i < params.size("bottom"); ++i) {
    const std::string& name = params.string("bottom", i);
    require(blob_indices_.contains(name), "no earlier layer has a top named \"", name, '"');
    wiring.bottom.push_back(blob_indices_[name]);
    available.erase(name);
  }
  for (int i = 0; i < params.size("top"); ++i) {
    const std::string& name = params.string("top", i);
    if (i < params.size("bottom") && name == params.string("bottom", i)) {
      require(traits.in_place, layer.type(), " cannot work in place: give top \"", name,
              "\" another name than the bottom");
      wiring.top.push_back(wiring.bottom[i]);
    } else {
      require(blob_indices_.emplace(name, blobs_.size()).second, "blob \"", name,
              "\" already exists. A top may reuse a name only to work in place on a bottom that "
              "no other layer reads");
      add_top(name);
    }
    available[name] = wiring.top.back();
  }
  if (traits.loss && wiring.top.empty()) add_top("(automatic)");
  check_arity(layer, "top", int(wiring.top.size()), traits.tops);
}

void Net::register_parameters(const Layer& layer, Wiring& wiring) {
  const Params& params = layer.params();
  require(params.size("param") <= std::ssize(layer.blobs()), "there are ", params.size("param"),
          " param blocks for ", layer.blobs().size(), " blobs");
  const LayerTraits traits = layer.traits();
  for (int i = 0; i < std::ssize(layer.blobs()); ++i) {
    const BlobPtr& blob = layer.blobs()[i];
    const float learns = traits.learns && i + traits.statistics < std::ssize(layer.blobs());
    const int next = int(learnables_.size());
    if (i >= params.size("param")) {
      wiring.learnables.push_back(next);
      learnables_.push_back({blob, learns, learns});
      continue;
    }
    const Params& spec = params.message("param", i);
    const std::string& name = spec.string("name");
    const SharedParameter own{next, spec};
    const SharedParameter& first = name.empty() ? own : shared_.emplace(name, own).first->second;
    wiring.learnables.push_back(first.learnable);
    if (first.learnable == next) {
      learnables_.push_back(
          {blob, learns * spec.real("lr_mult"), learns * spec.real("decay_mult")});
      continue;
    }
    Learnable& owner = learnables_[first.learnable];
    require(spec.string("share_mode") == "PERMISSIVE" ? blob->count() == owner.blob->count()
                                                      : blob->shape() == owner.blob->shape(),
            "shared parameter \"", name, "\" has shape ", blob->shape(), " here and ",
            owner.blob->shape(), " where it first appears");
    if (learns) merge_multiplier("lr_mult", first.spec, spec, owner.lr_mult);
    merge_multiplier("decay_mult", first.spec, spec, owner.decay_mult);
    blob->share_data(*owner.blob);
    blob->share_diff(*owner.blob);
  }
}

// A layer runs backward if it leads to a loss and something at or below it learns.
void Net::find_backward_layers() {
  std::vector<bool> above_learner(blobs_.size());
  for (size_t l = 0; l < layers_.size(); ++l) {
    const Params& params = layers_[l]->params();
    Wiring& wiring = wiring_[l];
    const int stated = params.size("propagate_down");
    require(stated == 0 || stated == std::ssize(wiring.bottom), layers_[l]->spec().place,
            ": there are ", stated, " propagate_down values for ", wiring.bottom.size(),
            " bottoms");
    bool needed =
        std::ranges::any_of(wiring.learnables, [&](int i) { return learnables_[i].lr_mult != 0; });
    for (int i = 0; i < std::ssize(wiring.bottom); ++i) {
      const bool wanted =
          stated ? params.flag("propagate_down", i) : above_learner[wiring.bottom[i]];
      wiring.propagates.push_back(i < layers_[l]->traits().differentiable_bottoms &&
                                  (wanted || options_.force_backward));
      needed |= wiring.propagates.back();
    }
    wiring.needs_backward = needed || options_.force_backward;
    for (const int top : wiring.top) above_learner[top] = needed;
  }
  if (options_.force_backward) return;

  std::vector<bool> gets_gradient(blobs_.size());
  for (auto wiring = wiring_.rbegin(); wiring != wiring_.rend(); ++wiring) {
    bool leads_to_loss = false;
    for (size_t i = 0; i < wiring->top.size(); ++i) {
      leads_to_loss |= wiring->loss_weights[i] != 0 || gets_gradient[wiring->top[i]];
    }
    wiring->needs_backward &= leads_to_loss;
    for (size_t i = 0; i < wiring->bottom.size(); ++i) {
      if (!wiring->needs_backward) wiring->propagates[i] = false;
      gets_gradient[wiring->bottom[i]] = wiring->propagates[i];
    }
  }
}

// Tells each top of its reader, and lets those of Split, Flatten and Reshape share their bottom's
// data, as in Caffe, unless that would let an in-place layer overwrite it.
void Net::link_layers() {
  std::vector<LoweredLayer::Top*> latest(blobs_.size());
  for (int l = 0; l < std::ssize(layers_); ++l) {
    const Wiring& wiring = wiring_[l];
    for (size_t i = 0; i < wiring.bottom.size(); ++i) {
      LoweredLayer::Top& top = *latest[wiring.bottom[i]];
      top.reader = l;
      top.overwritten = i < wiring.top.size() && wiring.top[i] == wiring.bottom[i];
      top.gets_gradient = wiring.needs_backward && wiring.propagates[i];
    }
    for (size_t i = 0; i < wiring.top.size(); ++i)
      latest[wiring.top[i]] = &lowerings_[l].pattern.top[i];
  }
  splits_.assign(blobs_.size(), -1);
  for (int l = 0; l < std::ssize(layers_); ++l) {
    const Wiring& wiring = wiring_[l];
    for (size_t i = 0; layers_[l]->type_traits().shares_data && i < wiring.top.size(); ++i) {
      LoweredLayer::Top& top = lowerings_[l].pattern.top[i];
      top.shares_data = !top.overwritten;
      if (top.shares_data) blobs_[wiring.top[i]]->share_data(*blobs_[wiring.bottom[0]]);
      if (top.shares_data && layers_[l]->type() == "Split") splits_[wiring.top[i]] = l;
    }
  }
}

void Net::number_variables() {
  std::unordered_map<const Storage*, int> numbers;
  const auto number = [&](const StoragePtr& storage) {
    const auto [entry, added] = numbers.emplace(storage.get(), 0);
    return added ? entry->second = runtime_.variables().add(storage) : entry->second;
  };
  const auto end_of = [&](const Blob& blob) {
    return LoweredLayer::End{blob.shape(), number(blob.data_storage()),
                             number(blob.diff_storage())};
  };
  for (const BlobPtr& blob : blobs_) variables_.push_back({end_of(*blob).data, end_of(*blob).diff});
  for (Learnable& learnable : learnables_)
    learnable.data = end_of(*learnable.blob).data, learnable.diff = end_of(*learnable.blob).diff;
  output_sums_->pinned = true;
  output_sums_variable_ = number(output_sums_);

  for (size_t l = 0; l < layers_.size(); ++l) {
    const Wiring& wiring = wiring_[l];
    LoweredLayer& pattern = lowerings_[l].pattern;
    pattern.runs_backward = wiring.needs_backward;
    for (size_t i = 0; i < wiring.bottom.size(); ++i)
      pattern.bottom.push_back({end_of(*blobs_[wiring.bottom[i]]), wiring.propagates[i]});
    for (size_t i = 0; i < wiring.top.size(); ++i) {
      static_cast<LoweredLayer::End&>(pattern.top[i]) = end_of(*blobs_[wiring.top[i]]);
      pattern.top[i].loss_weight = wiring.loss_weights[i];
    }
    for (size_t i = 0; i < wiring.learnables.size(); ++i) {
      const bool learns = options_.force_backward || learnables_[wiring.learnables[i]].lr_mult != 0;
      pattern.params.push_back({end_of(*layers_[l]->blobs()[i]), learns});
    }
  }
}

}  // namespace caffe
