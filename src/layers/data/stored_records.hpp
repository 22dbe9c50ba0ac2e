// Records in memory, and which of them each item of a batch is.
#pragma once

#include "caffe/layer.hpp"

namespace caffe {

// Which record stands at each position of the endless sequence that batches are cut from.
struct RecordOrder {
  Int64 count;
  bool shuffle;
  Index skip_below;  // the sequence starts at a random position below this

  CAFFE_INLINE Int64 at(Int64 position, UInt64 seed) const {
    if (skip_below > 0) position += Random{seed}.below(skip_below, 2);
    const Int64 epoch = position / count, index = position - epoch * count;
    return shuffle ? Random{seed}.fork(0).fork(epoch).permute(index, count) : index;
  }
};

CAFFE_INLINE Random transform_draws(UInt64 seed, Int64 position) {
  return Random{seed}.fork(1).fork(position);
}

// The batch that a pass takes. Memory holds all records, or this worker's from *first_pass on.
struct Batch {
  RecordOrder order;
  Index size;
  const Cursor* cursor;
  const Int64* first_pass;

  CAFFE_INLINE Int64 position(Index item) const { return cursor->in_sequence(item, size); }
  CAFFE_INLINE Random draws(Index item) const {
    return transform_draws(cursor->seed, position(item));
  }
  CAFFE_INLINE Index record(Index item) const {
    return first_pass ? (cursor->passes - *first_pass) * size + item
                      : order.at(position(item), cursor->seed);
  }
};

// One array of each record.
struct StoredArrays {
  const void* values;
  bool floats;
  Index stride, channels, height, width;

  CAFFE_INLINE float at(Index record, Index channel, Index pixel) const {
    const Index i = record * stride + channel * height * width + pixel;
    return floats ? read_constant(static_cast<const float*>(values) + i)
                  : read_constant(static_cast<const unsigned char*>(values) + i);
  }
};

}  // namespace caffe
