#include "caffe/buffer.hpp"

#include <cstring>
#include <utility>

#include "caffe/detail/backend.hpp"
#include "caffe/error.hpp"
#include "caffe/kernel/random.hpp"

namespace caffe {
namespace {

UInt64 unused_version() {
  static std::atomic<UInt64> buffers = 0;
  return Random{0}.fork(++buffers).state;
}

}  // namespace

Snapshot::Snapshot(BufferPtr source) : source_(std::move(source)) {
  Buffer& buffer = *source_;
  const std::lock_guard lock(buffer.mutex_);
  if (!buffer.snapshot_) buffer.snapshot_ = std::make_shared<BufferPtr>();
  copy_ = buffer.snapshot_;
  if (buffer.lent_ || buffer.device_lent_)
    buffer.fill(*copy_, true);  // a borrower gives no warning
}

BufferPtr Snapshot::contents() const {
  const std::lock_guard lock(source_->mutex_);
  source_->fill(*copy_, true);
  return *copy_;
}

Buffer::Buffer(Index bytes) : bytes_(bytes), version_(unused_version()) {}

// A copy that is lent from the host is made there, where it can be compared.
void Buffer::copy_to(Buffer& other, bool waits) const {
  if (!is_allocated()) return other.clear();
  if (!device_ || device_stale_ || (lent_ && !host_stale_ && !device_lent_)) {
    std::memcpy(other.overwrite<void>(), host_.get(), bytes_);
    return;
  }
  gpu_->copy(other.address(gpu_), device_.get(), bytes_);
  if (waits) gpu_->synchronize();
  other.device_stale_ = false, other.host_stale_ = true;
}

void Buffer::fill(BufferPtr& snapshot, bool waits) {
  if (snapshot) return;
  if (spare_.use_count() != 1) spare_ = std::make_shared<Buffer>(bytes_);
  copy_to(*spare_, waits);
  snapshot = spare_;
}

void Buffer::protect_snapshot(bool waits) {
  if (snapshot_.use_count() > 1) fill(*snapshot_, waits);
}

void Buffer::change() {
  if (snapshot_ && *snapshot_) snapshot_ = nullptr;
  ++version_;
}

BufferPtr Buffer::clone() {
  const BufferPtr other = std::make_shared<Buffer>(bytes_);
  const std::lock_guard lock(mutex_);
  copy_to(*other, true);
  return other;
}

void Buffer::clear() {
  if (is_allocated()) std::memset(overwrite<void>(), 0, bytes_);
}

void Buffer::remember_host() {
  const auto* const first = static_cast<const std::byte*>(host_.get());
  lent_contents_.assign(first, first + bytes_);
}

void Buffer::update_host() {
  if (device_lent_) assume_borrower_wrote();
  if (!host_) host_ = allocate_host(bytes_);
  if (host_stale_) gpu_->download(host_.get(), device_.get(), bytes_);
  host_stale_ = false;
  if (device_lent_ && !device_stale_) remember_host();
}

void Buffer::assume_borrower_wrote() {
  if (!lent_ && !device_lent_) return;
  change();
  device_stale_ |=
      lent_ && (lent_contents_.empty() || std::memcmp(lent_contents_.data(), host_.get(), bytes_));
  lent_ = lent_ && host_.use_count() > 1;
  if (!device_lent_) return;
  gpu_->synchronize_all();
  host_stale_ = !device_stale_;
  device_lent_ = device_.use_count() > 1;
  if (!device_lent_) lent_contents_.clear();
}

bool Buffer::equals_snapshot() const {
  const Buffer* const copy = snapshot_ ? snapshot_->get() : nullptr;
  return copy && copy->host_ && !copy->host_stale_ && !host_stale_ && !device_lent_ &&
         same_bytes(copy->host_.get(), host_.get(), bytes_);
}

void Buffer::refresh(UInt64 run) {
  if (!lent_ && !device_lent_) return;
  const std::lock_guard lock(mutex_);
  if (std::exchange(refreshed_in_, run) == run) return;
  const bool held = host_.use_count() > 1;
  if (!equals_snapshot()) return assume_borrower_wrote();
  lent_ = held;
}

void* Buffer::host(bool writes, bool reads) {
  const std::lock_guard lock(mutex_);
  if (writes) protect_snapshot();
  if (!reads) {
    if (!host_) host_ = allocate_host(bytes_);
    host_stale_ = false;
  }
  update_host();
  if (writes) change(), device_stale_ = true;
  return host_.get();
}

std::shared_ptr<void> Buffer::lend() {
  const std::lock_guard lock(mutex_);
  update_host();
  protect_snapshot();
  lent_ = true;
  return host_;
}

std::shared_ptr<void> Buffer::lend(const BackendPtr& backend) {
  if (!backend->is_gpu()) return lend();
  address(backend);
  {
    const std::lock_guard lock(mutex_);
    assume_borrower_wrote();
  }
  acquire(backend, false);
  const std::lock_guard lock(mutex_);
  protect_snapshot();
  if (lent_) remember_host();
  device_lent_ = true;
  return device_;
}

bool Buffer::is_held() {
  const std::lock_guard lock(mutex_);
  return host_.use_count() > 1 || device_.use_count() > 1;
}

void* Buffer::address(const BackendPtr& backend) {
  if (!backend->is_gpu()) return host(false);
  const std::lock_guard lock(mutex_);
  if (!device_) {
    device_ = backend->allocate(bytes_);
    gpu_ = backend;
  }
  if (gpu_ != backend)
    fail("nets on different GPUs, or in different precisions, cannot share blobs");
  return device_.get();
}

void Buffer::acquire(const BackendPtr& backend, bool writes) {
  if (!backend->is_gpu()) {
    if (writes) host(true);  // `address` has brought the contents
    return;
  }
  const std::lock_guard lock(mutex_);
  if (device_stale_) gpu_->upload(device_.get(), host_.get(), bytes_);
  if (device_stale_ && device_lent_) remember_host();
  device_stale_ = false;
  if (!writes) return;
  protect_snapshot(false);  // the run follows on the same stream
  change();
  host_stale_ = true;
}

// Nothing may fail here, with the run done. A snapshot that another thread has taken meanwhile was
// of no one moment anyway.
void Buffer::finish_writing() {
  const std::lock_guard lock(mutex_);
  change();
  if (lent_) update_host();
}

}  // namespace caffe
