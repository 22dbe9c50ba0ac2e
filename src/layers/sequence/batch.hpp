// A batch of sequences, which may end before the blob does.
#pragma once

#include "caffe/layer.hpp"

namespace caffe {

// A row is the channels of one item at one step.
struct SequenceBatch {
  Index items, steps, channels;
  bool time_first;

  CAFFE_INLINE Role role_of(int field) const { return field < 2 ? Role::kSize : Role::kFixed; }

  CAFFE_INLINE Index rows() const { return items * steps; }
  CAFFE_INLINE Index row(Index item, Index step) const {
    return time_first ? step * items + item : item * steps + step;
  }
};

struct SequenceLengths {
  const float* values;  // if null, each sequence has all the steps
  Index steps;

  CAFFE_INLINE bool is_valid(float length) const {
    return length >= 0 && length <= float(steps) && length == floorf(length);
  }
  CAFFE_INLINE Index operator[](Index item) const {
    return values && is_valid(values[item]) ? Index(values[item]) : steps;
  }
};

struct CheckLengths {
  CAFFE_KERNEL;
  SequenceLengths lengths;
  FaultReporter fault;

  CAFFE_INLINE void operator()(Index item) const {
    if (!lengths.is_valid(lengths.values[item])) fault.report(lengths.values[item]);
  }
};

#ifndef CAFFE_DEVICE_CODE

inline SequenceBatch sequences_in(const Shape& shape, bool time_first) {
  require(shape.axes() == 3 && shape[!time_first] > 0 && shape[2] > 0, "a sequence bottom must be ",
          time_first ? "(steps, items, channels)" : "(items, steps, channels)", ", not ", shape,
          ". A Permute or Reshape layer can put it in that form");
  return {shape[time_first], shape[!time_first], shape[2], time_first};
}

inline Shape shape_of(const SequenceBatch& batch, Index channels) {
  return batch.time_first ? Shape{batch.steps, batch.items, channels}
                          : Shape{batch.items, batch.steps, channels};
}

inline void require_lengths(const Shape& shape, const SequenceBatch& batch) {
  require(shape.count() == batch.items && shape.count(1) == 1, "there are ", batch.items,
          " sequences, but their lengths have shape ", shape);
}

inline void check_lengths(Recorder& recorder, Index items, SequenceLengths lengths) {
  if (!lengths.values) return;
  recorder.map(items, CheckLengths{lengths, recorder.check([](float length) {
                                     return text("length ", length,
                                                 " is out of range: lengths must be whole numbers "
                                                 "from 0 to the bottom's number of steps");
                                   })});
}

#endif

}  // namespace caffe
