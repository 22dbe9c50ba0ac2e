#include "runtime/section.hpp"

#include <algorithm>

namespace caffe {

Section::Section(int first, std::span<const LoweredPtr> lowered)
    : first(first), layers(lowered.begin(), lowered.end()) {
  std::unordered_map<int, size_t> positions;
  const auto member = [&](const LoweredLayer::End& end, bool is_diff) -> Member& {
    const int variable = is_diff ? end.diff : end.data;
    const auto [entry, added] = positions.emplace(variable, members.size());
    if (added) members.push_back({variable, is_diff});
    Member& found = members[entry->second];
    found.bytes = max(found.bytes, 4 * end.shape.count());
    return found;
  };
  // For each blob that is made here, whether a layer that makes it reads its gradient.
  std::unordered_map<int, bool> made;
  for (int l = first; l <= last(); ++l) {
    const LoweredLayer& layer = *layers[l - first];
    for (size_t i = 0; i < layer.bottom.size(); ++i) {
      const LoweredLayer::Bottom& bottom = layer.bottom[i];
      const bool enters = !made.contains(bottom.diff);
      if (layer.runs_backward && bottom.propagates) {
        Member& diff = member(bottom, true);
        diff.written = true, diff.on_boundary |= enters;
      }
      if (!enters) continue;
      Member& data = member(bottom, false);
      data.read = data.on_boundary = true;
      data.read_backward |= i >= layer.top.size() || layer.top[i].diff != bottom.diff;
    }
    for (const LoweredLayer::Top& top : layer.top) {
      const bool leaves = top.reader < 0 || top.reader > last();
      Member& data = member(top, false);
      data.read |= top.given, data.on_boundary |= leaves || top.given;
      data.read_backward |= !top.overwritten;
      if (!top.given && !top.shares_data) data.written = true, data.last_writer = l;
      const bool is_seed = leaves || (!top.overwritten && !top.gets_gradient);
      if (!(made[top.diff] |= layer.runs_backward) || !is_seed) continue;
      Member& diff = member(top, true);
      diff.read = true, diff.on_boundary |= leaves;
    }
    for (const LoweredLayer::Parameter& param : layer.params)
      weights.push_back({4 * param.shape.count(), param.data});
    state.insert(state.end(), layer.state.begin(), layer.state.end());
    if (layer.bottom.empty()) sources.push_back(layer.layer.get());
    runs_backward |= layer.runs_backward;
  }
}

std::shared_ptr<Plan> Section::plan(const Visibility& visible, GraphOptions options,
                                    Context& context) {
  constexpr size_t kMostPlans = 8;
  const auto found = std::ranges::find_if(plans_, [&](const Planned& planned) {
    return planned.options == options && planned.visible == visible;
  });
  if (found != plans_.end()) {
    plans_.splice(plans_.begin(), plans_, found);
    return found->plan;
  }
  std::unordered_set<int> variables;
  for (size_t i = 0; i < members.size(); ++i) {
    if (visible[i]) variables.insert(members[i].variable);
  }
  plans_.push_front(
      {visible, options,
       std::make_shared<Plan>(build_graph(layers, variables, options), options.purpose, context)});
  if (plans_.size() > kMostPlans) plans_.pop_back();
  return plans_.front().plan;
}

SectionPtr SectionCache::find(int first, std::span<const LoweredPtr> layers) {
  for (const Recent::iterator& known : by_first_[first]) {
    if (!std::ranges::equal((*known)->layers, layers)) continue;
    recent_.splice(recent_.begin(), recent_, known);
    return *known;
  }
  recent_.push_front(std::make_shared<Section>(first, layers));
  by_first_[first].push_back(recent_.begin());
  for (room_ -= std::ssize(layers); room_ < 0; recent_.pop_back()) {
    room_ += std::ssize(recent_.back()->layers);
    std::erase(by_first_[recent_.back()->first], std::prev(recent_.end()));
  }
  return recent_.front();
}

}  // namespace caffe
