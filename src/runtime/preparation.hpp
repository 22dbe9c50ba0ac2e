// The results of steps that depend only on the weights. All of a net's programs share them, so
// packed weights outlive a reshape and serve every range of layers.
#pragma once

#include <unordered_map>

#include "caffe/detail/step.hpp"

namespace caffe {

struct Prepared {
  std::vector<BufferPtr> results;  // for each access that writes
  std::vector<BufferPtr> sources;  // held so that no other buffer gets their addresses
  UInt64 stamp = 0;                // of the versions that the results were made from
};

class PreparedCache {
 public:
  // The same for steps that do the same to the same slots. Those that it reads must not be hidden.
  std::shared_ptr<Prepared> find(const Step& step, const std::vector<SlotPtr>& slots);

 private:
  std::unordered_map<std::string, std::weak_ptr<Prepared>> entries_;
  size_t swept_size_ = 0;
};

}  // namespace caffe
