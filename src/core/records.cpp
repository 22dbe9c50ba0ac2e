#include "caffe/records.hpp"

namespace caffe {

void Records::make_resident() {
  constexpr Index kBytesAtOnce = 16 << 20;
  pixels = std::make_shared<Buffer>(count * bytes_of(shape));
  labels = make_buffer(count);
  const Index step = ceil_div(kBytesAtOnce, bytes_of(shape));
  for (Index first = 0; first < count; first += step) {
    Picks picks;
    for (Index i = first; i < min(first + step, count); ++i) picks.emplace_back(i, 0);
    read(picks, {}, pixels->write<std::byte>() + first * bytes_of(shape), labels->write() + first);
  }
  read = nullptr;  // lets the source close its files
}

}  // namespace caffe
