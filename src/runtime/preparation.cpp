#include "runtime/preparation.hpp"

namespace caffe {

std::shared_ptr<Prepared> PreparedCache::find(const Step& step, const std::vector<SlotPtr>& slots) {
  std::vector<Int64> words = step.fields;
  words.push_back(reinterpret_cast<Int64>(step.type));
  for (const Access& access : step.accesses) {
    const Slot& slot = *slots[access.slot];
    words.insert(words.end(), {access.field, access.offset, slot.bytes, slot.variable,
                               reinterpret_cast<Int64>(slot.buffer.get())});
  }
  if (entries_.size() > 2 * swept_size_) {
    std::erase_if(entries_, [](const auto& entry) { return entry.second.expired(); });
    swept_size_ = entries_.size();
  }
  std::weak_ptr<Prepared>& entry =
      entries_[{reinterpret_cast<const char*>(words.data()), words.size() * sizeof(Int64)}];
  if (const std::shared_ptr<Prepared> known = entry.lock()) return known;

  const auto prepared = std::make_shared<Prepared>();
  for (const Access& access : step.accesses) {
    const Slot& slot = *slots[access.slot];
    if (access.writes) prepared->results.push_back(std::make_shared<Buffer>(slot.bytes));
    if (slot.buffer) prepared->sources.push_back(slot.buffer);
  }
  entry = prepared;
  return prepared;
}

}  // namespace caffe
