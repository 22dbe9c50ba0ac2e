#include "caffe/records.hpp"

#include <numeric>

namespace caffe {

void Records::make_resident() {
  constexpr Index kBytesAtOnce = 16 << 20;
  pixels = std::make_shared<Buffer>(count * record_bytes());
  labels = make_buffer(count);
  const Index step = ceil_div(kBytesAtOnce, record_bytes());
  for (Index first = 0; first < count; first += step) {
    std::vector<Index> indices(lesser(step, count - first));
    std::iota(indices.begin(), indices.end(), first);
    read(indices, pixels->write<std::byte>() + first * record_bytes(), labels->write() + first);
  }
  read = nullptr;  // lets the source close its files
}

}  // namespace caffe
