// Counter-based randomness: a draw is a function of a seed and a position, so both devices agree
// and a run can be resumed or replayed from two integers.
#pragma once

#include "caffe/kernel/portable.hpp"

namespace caffe {

struct Random {
  UInt64 state;

  // An independent stream for each key. The mixing function is SplitMix64's.
  CAFFE_INLINE Random fork(UInt64 key) const {
    UInt64 z = state + (key + 1) * 0x9e3779b97f4a7c15ull;
    z = (z ^ z >> 30) * 0xbf58476d1ce4e5b9ull;
    z = (z ^ z >> 27) * 0x94d049bb133111ebull;
    return {z ^ z >> 31};
  }

  // In (0, 1), never at either end.
  CAFFE_INLINE float uniform(UInt64 key) const {
    return (float(fork(key).state >> 41) + 0.5f) / (1 << 23);
  }

  CAFFE_INLINE Index below(Index bound, UInt64 key) const {
    return Index((fork(key).state >> 32) * UInt64(bound) >> 32);
  }

  // Uses keys 0 and 1.
  CAFFE_INLINE float normal() const {
    return sqrtf(-2 * logf(uniform(0))) * cosf(6.2831853f * uniform(1));
  }

  // Element i of a random permutation of 0 .. count - 1: a Feistel network over enough bits,
  // applied until the result is in range.
  CAFFE_INLINE Int64 permute(Int64 i, Int64 count) const {
    int bits = 4;
    while (count > Int64(1) << bits) ++bits;
    const int low_bits = bits / 2;
    const unsigned low_mask = (1u << low_bits) - 1, high_mask = (1u << (bits - low_bits)) - 1;
    do {
      unsigned low = unsigned(i) & low_mask, high = unsigned(i >> low_bits);
      CAFFE_UNROLL
      for (int round = 0; round < 3; ++round) {
        const UInt64 keys = fork(round).state;
        high = (high + scramble(low + unsigned(keys))) & high_mask;
        low = (low + scramble(high + unsigned(keys >> 32))) & low_mask;
      }
      i = Int64(high) << low_bits | low;
    } while (i >= count);
    return i;
  }

 private:
  static CAFFE_INLINE unsigned scramble(unsigned v) {
    v = (v ^ v >> 16) * 0x85ebca6bu;
    v = (v ^ v >> 13) * 0xc2b2ae35u;
    return v ^ v >> 16;
  }
};

// All that a layer with randomness or a place in its data has to remember.
struct Cursor {
  UInt64 seed;
  Int64 passes;
  // Workers take the parts of one large batch in turn. These many come before this one, and after.
  Int64 parts_before = 0, parts_after = 0;

  // An item's number in the whole batch, of which each worker has `items`.
  CAFFE_INLINE Int64 in_batch(Int64 item, Int64 items) const { return parts_before * items + item; }
  // Its number in the endless sequence of all batches.
  CAFFE_INLINE Int64 in_sequence(Int64 item, Int64 items) const {
    return passes * (parts_before + 1 + parts_after) * items + in_batch(item, items);
  }
};

struct AdvanceCursor {
  CAFFE_KERNEL;
  Cursor* cursor;
  CAFFE_INLINE void operator()(Index) const { ++cursor->passes; }
};

}  // namespace caffe
