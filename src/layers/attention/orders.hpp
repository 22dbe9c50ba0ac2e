// The blobs of AxialAttention are ordered head by head, as in the reference implementation, and its
// kernels put the heads innermost and pad to whole quads. Each table here gives, for an index of
// the kernels, the index in a blob, or -1 for padding.
#pragma once

#include <vector>

#include "layers/attention/sequences.hpp"

namespace caffe::attention {

inline std::vector<int> inverse(const std::vector<int>& order, Index count) {
  std::vector<int> result(count);
  for (size_t i = 0; i < order.size(); ++i) {
    if (order[i] >= 0) result[order[i]] = int(i);
  }
  return result;
}

struct Orders {
  Geometry geometry;
  Index heads, size;  // size is of one head's output
  Index span;
  bool interleaves;

  std::vector<int> projection() const {
    return by_head(geometry.features(), [&](Index head, Index c) {
      return feature(c) < 0 ? -1 : 2 * size * head + feature(c);
    });
  }

  std::vector<int> logits() const {
    return by_head(kTerms, [&](Index head, Index term) { return term * heads + head; });
  }

  // The reference interleaves the two halves.
  std::vector<int> mixed() const {
    std::vector<int> order;
    for (const int half : {0, 1}) {
      for (const int channel : by_channel()) order.push_back(channel < 0 ? -1 : 2 * channel + half);
    }
    return order;
  }

  // With `interleaves`, the four quarters of the channels become the components of quaternions.
  std::vector<int> output() const {
    std::vector<int> order = by_channel();
    const int quarter = int(heads * size / 4);
    for (int& channel : order) {
      if (interleaves && channel >= 0) channel = channel % quarter * 4 + channel / quarter;
    }
    return order;
  }

  bool output_is_in_order() const { return interleaves && size == 2 * geometry.key_size; }

  // The other way round: for each channel of the top that shows the weights, that of the kernels.
  std::vector<int> weights() const {
    const Index length = geometry.length();
    return inverse(by_head(length, [&](Index head, Index j) { return head * length + j; }),
                   heads * length);
  }

  // The blob indexes Rk by j - i, and the kernels index everything by i - j.
  std::vector<int> relative() const {
    std::vector<int> order(geometry.relative_count(), -1);
    for (Index c = 0; c < geometry.features(); ++c) {
      const Index sign = c / geometry.key_size == 1 ? -1 : 1;
      for (Index offset = 1 - geometry.length(); feature(c) >= 0 && offset < geometry.length();
           ++offset) {
        order[geometry.relative_index(c, offset)] =
            int(feature(c) * (2 * span - 1) + sign * offset + span - 1);
      }
    }
    return order;
  }

 private:
  Index feature(Index padded) const {
    const Index part = min(padded / geometry.key_size, 2), c = padded - part * geometry.key_size;
    return c < (part == 2 ? size : size / 2) ? part * size / 2 + c : -1;
  }

  std::vector<int> by_channel() const {
    return by_head(2 * geometry.key_size,
                   [&](Index head, Index c) { return c < size ? head * size + c : -1; });
  }

  // A quad's heads are a quarter of the heads apart, which is what quaternion outputs need.
  template <class IndexOf>
  std::vector<int> by_head(Index features, IndexOf index_of) const {
    std::vector<int> order;
    for (Index i = 0; i < geometry.head_quads * features * 4; ++i) {
      const Index head = i % 4 * geometry.head_quads + i / 4 / features;
      order.push_back(head < heads ? int(index_of(head, i / 4 % features)) : -1);
    }
    return order;
  }
};

}  // namespace caffe::attention
