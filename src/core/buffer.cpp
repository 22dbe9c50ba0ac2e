#include "caffe/buffer.hpp"

#include <cstring>

#include "caffe/detail/backend.hpp"
#include "caffe/error.hpp"

namespace caffe {

void Buffer::reveal() {
  if (!hidden_) return;
  hidden_ = false;
  if (is_allocated()) std::memset(write(), 0, bytes_);  // the plan's layout means nothing now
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
  ++version_;
  device_stale_ |=
      lent_ && (lent_contents_.empty() || std::memcmp(lent_contents_.data(), host_.get(), bytes_));
  lent_ = lent_ && host_.use_count() > 1;
  if (!device_lent_) return;
  gpu_->synchronize_all();
  host_stale_ = !device_stale_;
  device_lent_ = device_.use_count() > 1;
  if (!device_lent_) lent_contents_.clear();
}

void* Buffer::host(bool writes) {
  const std::lock_guard lock(mutex_);
  update_host();
  version_ += writes;
  device_stale_ |= writes;
  return host_.get();
}

std::shared_ptr<void> Buffer::lend() {
  const std::lock_guard lock(mutex_);
  update_host();
  lent_ = true;
  return host_;
}

std::shared_ptr<void> Buffer::lend(const BackendPtr& backend) {
  if (!backend->is_gpu()) return lend();
  acquire(backend, false);
  const std::lock_guard lock(mutex_);
  const std::shared_ptr<void> loan = device_;
  if (lent_) remember_host();
  device_lent_ = true;
  return loan;
}

UInt64 Buffer::version() {
  const std::lock_guard lock(mutex_);
  assume_borrower_wrote();
  return version_;
}

void* Buffer::acquire(const BackendPtr& backend, bool writes) {
  if (!backend->is_gpu()) return host(writes);
  const std::lock_guard lock(mutex_);
  if (!device_) {
    device_ = backend->allocate(bytes_);
    gpu_ = backend;
  }
  if (gpu_ != backend)
    fail("nets on different GPUs, or in different precisions, cannot share blobs");
  assume_borrower_wrote();
  if (device_stale_) gpu_->upload(device_.get(), host_.get(), bytes_);
  if (device_stale_ && device_lent_) remember_host();
  device_stale_ = false;
  version_ += writes;
  host_stale_ |= writes;
  return device_.get();
}

void Buffer::finish_writing() {
  const std::lock_guard lock(mutex_);
  ++version_;
  if (lent_) update_host();
}

}  // namespace caffe
