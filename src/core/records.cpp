#include "caffe/records.hpp"

namespace caffe {

Index Records::label_floats() const {
  Index total = 0;
  for (const Shape& other : others) total += other.count();
  return total;
}

void Records::make_resident() {
  constexpr Index kBytesAtOnce = 16 << 20;
  pixels = std::make_shared<Buffer>(count * bytes_of(shape));
  labels = make_buffer(max(count * label_floats(), 1));
  const Index step = ceil_div(kBytesAtOnce, bytes_of(shape) + 4 * label_floats());
  for (Index first = 0; first < count; first += step) {
    Picks picks;
    for (Index i = first; i < min(first + step, count); ++i) picks.emplace_back(i, 0);
    read(picks, {}, pixels->write<std::byte>() + first * bytes_of(shape),
         labels->write() + first * label_floats());
  }
  read = nullptr;  // lets the source close its files
}

}  // namespace caffe
