// A parameter with a value for each channel, or else with no axes and one value for them all.
#pragma once

#include "caffe/channelwise.hpp"

namespace caffe {

struct AddTotal {
  CAFFE_KERNEL;
  Accumulator gradient;
  CAFFE_INLINE void operator()(Index, float total) const { gradient.add(0, total); }
};

#ifndef CAFFE_DEVICE_CODE

inline Input values_by_channel(const Port& param, Index channels) {
  return {param.data, channels, 0, !param.shape.empty(), 0};
}

// Adds a term of sum_channels, over all of `top`, to the parameter's gradient if that is wanted.
template <class Term>
void add_channel_gradient(Recorder& recorder, const Port& param, const Port& top,
                          const Term& term) {
  if (!param.wants_gradient) return;
  const bool is_shared = param.shape.empty();
  const Accumulator gradient = recorder.accumulator(param.diff);
  const Accumulator each = is_shared ? Accumulator{recorder.scratch(top.shape[1]), true} : gradient;
  sum_channels(recorder, top.shape[0], top.geometry(), 1, term, AddToGradient{each});
  if (is_shared) recorder.sum(top.shape[1], Load{each.data}, AddTotal{gradient});
}

#endif

}  // namespace caffe
