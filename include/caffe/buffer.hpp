#pragma once

#include <memory>
#include <mutex>
#include <unordered_set>
#include <vector>

#include "caffe/kernel/portable.hpp"

namespace caffe {

class Backend;

// Zeroed memory that is allocated on first use and follows its users between host and GPU.
class Buffer {
 public:
  explicit Buffer(Index bytes, bool hidden = false) : bytes_(bytes), hidden_(hidden) {}

  Index bytes() const { return bytes_; }
  bool is_allocated() const { return host_ || device_; }

  // Nobody outside the plan has looked at a hidden buffer, so the plan may change its layout,
  // overlay it with others or never compute it.
  bool hidden() const { return hidden_; }
  void reveal();

  template <class T = float>
  const T* read() {
    return static_cast<const T*>(host(false));
  }

  template <class T = float>
  T* write() {
    return static_cast<T*>(host(true));
  }

  // Like write, for a caller that does not need the old contents.
  template <class T = float>
  T* overwrite() {
    host_stale_ = false;
    return write<T>();
  }

  // Host memory that the borrower may read and write between runs for as long as it holds it.
  std::shared_ptr<void> lend();

  // The same for the memory that a backend computes in.
  std::shared_ptr<void> lend(const std::shared_ptr<Backend>& backend);

  // Changes whenever the contents may have.
  UInt64 version();

  // Brings the contents to where a backend computes, and returns their fixed address there.
  void* acquire(const std::shared_ptr<Backend>& backend, bool writes);

  // After a run: shows a borrower what it has written, and outdates what was read meanwhile.
  void finish_writing();

 private:
  void* host(bool writes);
  void remember_host();
  void update_host();
  void assume_borrower_wrote();

  const Index bytes_;
  bool hidden_;
  std::mutex mutex_;  // nets on several threads may share weights or data
  std::shared_ptr<Backend> gpu_;
  std::shared_ptr<void> host_, device_;
  bool host_stale_ = false, device_stale_ = false, lent_ = false, device_lent_ = false;
  // While both sides are lent, tells whether the host's borrower wrote or only read.
  std::vector<std::byte> lent_contents_;
  UInt64 version_ = 1;
};

using BufferPtr = std::shared_ptr<Buffer>;
using BufferSet = std::unordered_set<const Buffer*>;

template <class T = float>
BufferPtr make_buffer(Index count, bool hidden = false) {
  return std::make_shared<Buffer>(count * Index(sizeof(T)), hidden);
}

}  // namespace caffe
