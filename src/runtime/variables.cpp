#include "runtime/variables.hpp"

#include <algorithm>
#include <atomic>

namespace caffe {

bool Variable::is_held() { return may_be_held = may_be_held && storage->at_least(0)->is_held(); }

int Variables::add(StoragePtr storage) {
  const Variable::State state = storage->pinned ? Variable::kStored : Variable::kBlank;
  variables_.push_back({std::move(storage), state});
  return int(variables_.size()) - 1;
}

void Variables::begin_run() {
  static std::atomic<UInt64> runs = 0;
  run_ = ++runs;
}

const BufferPtr& Variables::refreshed(const BufferPtr& buffer) const {
  buffer->refresh(run_);
  return buffer;
}

Buffer& Variables::find(const Slot& slot, bool) {
  return *refreshed(slot.buffer ? slot.buffer
                                : variables_[slot.variable].storage->at_least(slot.bytes));
}

Snapshot Variables::snapshot(int variable, Index bytes) {
  return Snapshot(refreshed(variables_[variable].storage->at_least(bytes)));
}

void Variables::recall(EntryPtr entry, const std::vector<int>& variables) {
  const std::unordered_set<int> wanted(variables.begin(), variables.end());
  std::unordered_map<int, BufferPtr> targets;
  for (const Section::Member& member : entry->section->members) {
    const Variable& variable = variables_[member.variable];
    if (variable.state == Variable::kVirtual && variable.source == entry &&
        (wanted.empty() || wanted.contains(member.variable)))
      targets[member.variable] = variable.storage->at_least(member.bytes);
  }
  try {
    for (const auto& [variable, buffer] : targets) refreshed(buffer);
    Replay(context_, sections_).recall(*entry, targets);
  } catch (...) {
    for (const auto& [variable, buffer] : targets) {
      if (!variables_[variable].is_held()) variables_[variable].storage->release();
    }
    throw;
  }
  for (const auto& [variable, buffer] : targets) variables_[variable].state = Variable::kStored;
}

void Variables::store(const std::vector<int>& variables) {
  for (const int number : variables) {
    Variable& variable = variables_[number];
    require(variable.state != Variable::kLost,
            "the last pass failed, and left a blob that is needed without values. Run it again");
    if (variable.state == Variable::kVirtual) recall(variable.source, variables);
    if (variable.state == Variable::kBlank) variable.storage->at_least(0)->clear();
    variable.state = Variable::kStored;
  }
}

void Variables::expose(int number) {
  constexpr int kSingleRecalls = 2;
  Variable& variable = variables_[number];
  if (variable.is_pinned()) return;
  // Someone who has looked at a few blobs is likely to look at them all, which one replay serves.
  if (variable.state == Variable::kVirtual && variable.source->recalls++ == kSingleRecalls) {
    try {
      recall(variable.source, {});
    } catch (const OutOfMemory&) {  // there may still be room for this one
    }
  }
  if (variable.state != Variable::kStored) store({number});
  variable.source = nullptr;
  variable.looks.note();
  variable.may_be_held = true;
}

void Variables::make_blank(int number) {
  Variable& variable = variables_[number];
  if (!variable.is_pinned()) variable.state = Variable::kBlank, variable.source = nullptr;
}

void Variables::begin_writing(int number, bool visible) {
  Variable& variable = variables_[number];
  if (!visible && variable.state == Variable::kStored && variable.looks.is_forgotten() &&
      !variable.is_held()) {
    variable.storage->release();
  }
  if (!visible || variable.state == Variable::kVirtual) variable.state = Variable::kLost;
  variable.source = nullptr;
}

void Variables::finish_writing(int number, const EntryPtr& source) {
  Variable& variable = variables_[number];
  variable.state = source ? Variable::kVirtual : Variable::kStored;
  variable.source = source;
  variable.wanted = false;
  variable.looks.pass();
}

}  // namespace caffe
