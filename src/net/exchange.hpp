#pragma once

#include "net/net.hpp"

namespace caffe {

// Averages gradients and running statistics over the workers. They pass through one flat buffer, in
// the order that backward finishes them, and each bucket of it leaves as soon as it is full.
class Exchange {
 public:
  // The last bucket has room for `extra` floats of the caller's.
  Exchange(std::shared_ptr<const Workers> workers, const std::vector<Learnable>& learnables,
           const std::vector<int>& statistics, Index extra);

  int workers() const { return workers_->count; }
  // The floats in each.
  std::vector<Index> bucket_sizes() const;

  // `write_extra` records the steps that fill the extra floats. Returns their sums.
  const float* record(Recorder& recorder, const std::function<void(float*)>& write_extra) const;

 private:
  struct Member {
    int variable;
    Index count, offset;
    bool is_gradient;
  };
  struct Bucket {
    Index begin = 0, end = 0;
    std::vector<Member> members = {};
  };

  std::shared_ptr<const Workers> workers_;
  std::vector<Bucket> buckets_;
  Index extra_offset_;
  BufferPtr flat_;
};

}  // namespace caffe
