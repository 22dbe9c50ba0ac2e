#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <vector>

#include "caffe/kernel/portable.hpp"

namespace caffe {

class Backend;
class Buffer;
using BufferPtr = std::shared_ptr<Buffer>;

// What a buffer held at one moment. Nothing is copied until the buffer is about to change.
class Snapshot {
 public:
  explicit Snapshot(BufferPtr source);

  const BufferPtr& source() const { return source_; }
  // Only to be read.
  BufferPtr contents() const;

 private:
  BufferPtr source_;
  std::shared_ptr<BufferPtr> copy_;
};

// Zeroed memory that is allocated on first use and follows its users between host and GPU.
class Buffer {
 public:
  explicit Buffer(Index bytes);

  Index bytes() const { return bytes_; }
  bool is_allocated() const { return host_ || device_; }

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
    return static_cast<T*>(host(true, false));
  }

  void clear();
  BufferPtr clone();

  // Host memory that the borrower may read and write between runs for as long as it holds it.
  std::shared_ptr<void> lend();
  // The same for the memory that a backend computes in.
  std::shared_ptr<void> lend(const std::shared_ptr<Backend>& backend);
  bool is_held();

  // The rest is for the runtime, in the order in which a run calls it.

  // Takes in what a borrower has written, unless that has been done for this run.
  void refresh(UInt64 run);
  // Changes whenever the contents do, and is unlike any other buffer's.
  UInt64 version() const { return version_; }
  // Its fixed place where a backend computes.
  void* address(const std::shared_ptr<Backend>& backend);
  // Brings the contents there.
  void acquire(const std::shared_ptr<Backend>& backend, bool writes);
  // Shows a borrower what the run has written, and outdates what was read meanwhile.
  void finish_writing();

 private:
  friend class Snapshot;

  void* host(bool writes, bool reads = true);
  void remember_host();
  void update_host();
  void assume_borrower_wrote();
  bool equals_snapshot() const;
  void copy_to(Buffer& other, bool waits) const;
  void fill(BufferPtr& snapshot, bool waits);
  void protect_snapshot(bool waits = true);
  void change();

  const Index bytes_;
  std::mutex mutex_;  // nets on several threads may share weights or data
  std::shared_ptr<Backend> gpu_;
  std::shared_ptr<void> host_, device_;
  bool host_stale_ = false, device_stale_ = false;
  // Every pass reads these three of each buffer, which it can do without the mutex.
  std::atomic<bool> lent_ = false, device_lent_ = false;
  std::atomic<UInt64> version_;
  // While both sides are lent, tells whether the host's borrower wrote or only read.
  std::vector<std::byte> lent_contents_;
  UInt64 refreshed_in_ = 0;
  std::shared_ptr<BufferPtr> snapshot_;  // of this version; it points to null until it is copied
  BufferPtr spare_;                      // the latest copy, whose memory the next may take
};

template <class T = float>
BufferPtr make_buffer(Index count) {
  return std::make_shared<Buffer>(count * Index(sizeof(T)));
}

}  // namespace caffe
