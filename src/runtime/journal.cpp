#include "runtime/journal.hpp"

#include <algorithm>
#include <cstring>

namespace caffe {

Checkpoint::Checkpoint(std::vector<BufferPtr> buffers, const BackendPtr& backend)
    : buffers_(std::move(buffers)) {
  Recorder recorder(backend);
  recorder.begin("checkpoint");
  for (const BufferPtr& buffer : buffers_) {
    const BufferPtr& copy = copies_.emplace_back(std::make_shared<Buffer>(buffer->bytes()));
    recorder.map(buffer->bytes() / 4,
                 Copy<int>{recorder.use<int>(buffer), recorder.use<int>(copy)});
  }
  copy_.emplace(recorder);
}

void Checkpoint::restore() const {
  for (size_t i = 0; i < buffers_.size(); ++i) {
    std::memcpy(buffers_[i]->write(), copies_[i]->read(), buffers_[i]->bytes());
  }
}

void Journal::set_sources(Sources sources) {
  sources_ = std::move(sources);
  for (Pool* pool : {&weights_, &inputs_, &visible_}) pool->clear();
}

std::shared_ptr<Checkpoint> Journal::save(Pool& pool, const std::vector<BufferPtr>& buffers) {
  auto unused = std::ranges::find_if(pool, [](const auto& held) { return held.use_count() == 1; });
  if (unused == pool.end()) {
    unused = pool.insert(unused, std::make_shared<Checkpoint>(buffers, backend_));
  }
  (*unused)->save();
  return *unused;
}

void Journal::note(bool forward, bool backward, Index repeats) {
  // Only the latest backward pass, the forward pass before it and the latest forward pass have
  // left anything in the blobs.
  if (forward && backward) {
    entries_.clear();
  } else if (forward) {
    if (!entries_.empty() && !entries_.back().backward) entries_.pop_back();
  } else {
    while (!entries_.empty() && !entries_.back().forward) entries_.pop_back();
    if (!entries_.empty()) entries_.erase(entries_.begin(), entries_.end() - 1);
  }
  entries_.push_back({forward, backward, repeats, save(weights_, sources_.weights),
                      forward ? save(inputs_, sources_.inputs) : save(visible_, sources_.visible)});
}

}  // namespace caffe
