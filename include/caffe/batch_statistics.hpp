// The per-channel arithmetic of batch normalisation, for BatchNorm and the layers that contain one.
#pragma once

#include "caffe/channelwise.hpp"

namespace caffe {

// A table has a row for each of these and a column for each channel. The forward pass fills the
// first four, and the backward pass a table of its own with the other three.
enum Coefficient { kMean, kFactor, kShift, kInverseDeviation, kForwardCoefficients };
enum GradientCoefficient { kOffset, kSlope, kGain, kGradientCoefficients };

// In both, row(r) gives the coefficient in a table's row r.
template <class V, class Row>
CAFFE_INLINE V normalised(V x, Row row) {
  return (x - row(kMean)) * row(kFactor) + row(kShift);
}

template <class V, class Row, class GradientRow>
CAFFE_INLINE V gradient_before_normalising(V gradient, V x, Row row, GradientRow gradient_row) {
  return gradient * gradient_row(kGain) + (x - row(kMean)) * gradient_row(kSlope) +
         gradient_row(kOffset);
}

struct Table {
  const float* values;
  Index channels;

  template <int L>
  CAFFE_INLINE auto column(Index c) const {
    return [this, c](int row) {
      return per_channel(values + row * channels, channels).load<L>(0, 0, c);
    };
  }
};

// Where a batch norm keeps what lasts. Channel c of the data has element order[c] of each blob, or
// none if that is negative.
struct BatchNormBlobs {
  const int* order;            // null for c itself
  const float *scale, *shift;  // may be null

  CAFFE_INLINE Index element(Index c) const { return order ? order[c] : c; }

  CAFFE_INLINE float factor(Index c, float inverse_deviation) const {
    return scale && element(c) >= 0 ? scale[element(c)] * inverse_deviation : inverse_deviation;
  }

  CAFFE_INLINE void fill(float* table, Index channels, Index c, float mean, float variance) const {
    const Index i = element(c);
    const float inverse = i < 0 ? 0 : 1 / sqrtf(variance);
    table[kMean * channels + c] = mean;
    table[kFactor * channels + c] = factor(c, inverse);
    table[kShift * channels + c] = shift && i >= 0 ? shift[i] : 0;
    table[kInverseDeviation * channels + c] = inverse;
  }
};

// Caffe keeps decayed sums of the statistics, and of their weights. Some forks have no weight, and
// keep moving averages of the mean and the biased variance, or nothing.
template <class T>
struct RunningSums {
  T *mean, *variance, *weight;
};

struct FinishStatistics {
  CAFFE_KERNEL;
  Index channels;
  float count, eps, decay;
  Input pivots;  // what the sums are taken about, if not zero
  BatchNormBlobs blobs;
  RunningSums<float> running;
  float* table;

  CAFFE_INLINE void operator()(Index, Index c, Array<float, 2> sums) const {
    const float offset = sums[0] / count, squares = max(sums[1] - offset * sums[0], 0.f);
    const float mean = offset + (pivots.data ? pivots.data[pivots.offset(0, 0, c)] : 0);
    blobs.fill(table, channels, c, mean, squares / count + eps);
    const Index i = blobs.element(c);
    if (i < 0) return;
    if (!running.weight) {
      if (running.mean) blend(running.mean[i], mean);
      if (running.variance) blend(running.variance[i], squares / count);
      return;
    }
    running.mean[i] = decay * running.mean[i] + mean;
    running.variance[i] = decay * running.variance[i] + squares / max(count - 1, 1.f);
    if (i == 0) *running.weight = decay * *running.weight + 1;
  }

  // Without decay, the average may start with any contents.
  CAFFE_INLINE void blend(float& average, float value) const {
    average = decay == 0 ? value : decay * average + (1 - decay) * value;
  }
};

// Takes the sums of the gradient, and of its product with the centred input.
struct FinishStatisticsGradient {
  CAFFE_KERNEL;
  float weight;  // of one element in the statistics: zero if they were stored
  BatchNormBlobs blobs;
  Table forward;
  Accumulator scale_gradient, shift_gradient;
  float* table;

  CAFFE_INLINE void operator()(Index, Index c, Array<float, 2> sums) const {
    const Index channels = forward.channels, i = blobs.element(c);
    const float inverse = forward.values[kInverseDeviation * channels + c];
    // From the scale as it is now, which is what a separate Scale layer would use.
    const float factor = table[kGain * channels + c] = blobs.factor(c, inverse);
    table[kOffset * channels + c] = -factor * weight * sums[0];
    table[kSlope * channels + c] = -factor * weight * inverse * inverse * sums[1];
    if (i >= 0 && scale_gradient.data) scale_gradient.add(i, sums[1] * inverse);
    if (i >= 0 && shift_gradient.data) shift_gradient.add(i, sums[0]);
  }
};

#ifndef CAFFE_DEVICE_CODE

struct BatchNormSettings {
  Index channels;
  float eps, decay;
  bool uses_stored;

  // From a message with BatchNormParameter's fields.
  static BatchNormSettings from(const Params& params, Phase phase, Index channels);
  Index table_floats() const { return kForwardCoefficients * channels; }
};

// Records the steps that fill one batch norm's tables.
class BatchStatistics {
 public:
  // `running` points at three ports. `table` has to last until the backward pass.
  BatchStatistics(BatchNormSettings settings, const Port* running, const Port* scale,
                  const Port* shift, float* table, const int* order = nullptr)
      : settings_(settings),
        running_{running[0].data, running[1].data, running[2].data},
        scale_(scale),
        shift_(shift),
        table_(table),
        order_(order) {}

  Table table() const { return {table_, settings_.channels}; }

  void measure(Recorder& recorder, Index items, Index pixels, Input x) const;
  // For a term that gives sums and sums of squares, of `count` elements in all.
  template <class Term>
  void measure(Recorder& recorder, Index items, Index pixels, const Term& term, Index count,
               Input pivots = {}) const {
    if (settings_.uses_stored) return recall(recorder);
    if (count == 0) return;
    sum_channels(recorder, items, {settings_.channels, pixels}, 1, term,
                 FinishStatistics{settings_.channels, float(count), settings_.eps, settings_.decay,
                                  pivots, blobs(), running_, table_});
  }
  void recall(Recorder& recorder) const;

  // Adds to the gradients of the scale and the shift, and returns the backward table.
  template <class Term>
  Table differentiate(Recorder& recorder, Index items, Index pixels, const Term& term,
                      Index count) const {
    const auto gradient = [&](const Port* port) {
      return port ? port->accumulator(recorder) : Accumulator{};
    };
    float* const result = recorder.scratch(kGradientCoefficients * settings_.channels);
    sum_channels(
        recorder, items, {settings_.channels, pixels}, 1, term,
        FinishStatisticsGradient{settings_.uses_stored ? 0 : 1 / float(max(count, 1)), blobs(),
                                 table(), gradient(scale_), gradient(shift_), result});
    return {result, settings_.channels};
  }

  // The whole backward pass. Nothing is written to an output without a tensor.
  void backward(Recorder& recorder, Index items, Index pixels, Input x, Input gradient,
                Epilogue to) const;

 private:
  BatchNormBlobs blobs() const {
    return {order_, scale_ ? scale_->data : nullptr, shift_ ? shift_->data : nullptr};
  }

  BatchNormSettings settings_;
  RunningSums<float> running_;
  const Port *scale_, *shift_;
  float* table_;
  const int* order_;
};

#endif

}  // namespace caffe
