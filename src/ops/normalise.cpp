#include "caffe/batch_statistics.hpp"

namespace caffe {

// Sums about each channel's first element, so that one pass loses nothing to a large mean.
struct Moments {
  CAFFE_KERNEL;
  Input values;

  template <int L>
  CAFFE_INLINE Array<Pack<L>, 2> at(Index, Index item, Index pixel, Index c) const {
    const Pack<L> deviation = values.load<L>(item, pixel, c) - values.load<L>(0, 0, c);
    return {deviation, deviation * deviation};
  }
};

struct RecallStatistics {
  CAFFE_KERNEL;
  Index channels;
  float eps;
  BatchNormBlobs blobs;
  RunningSums<const float> running;
  float* table;

  CAFFE_INLINE void operator()(Index c) const {
    const Index i = max(blobs.element(c), 0);
    const float weight = running.weight ? *running.weight : 1, scale = weight == 0 ? 0 : 1 / weight;
    blobs.fill(table, channels, c, running.mean ? scale * running.mean[i] : 0,
               (running.variance ? scale * running.variance[i] : 1) + eps);
  }
};

struct NormaliseChannels {
  CAFFE_KERNEL;
  Input from;
  Table table;
  Epilogue to;

  template <int L>
  CAFFE_INLINE void at(Index item, Index pixel, Index c) const {
    to.store(item, pixel, c, normalised(from.load<L>(item, pixel, c), table.column<L>(c)));
  }
};

struct GradientMoments {
  CAFFE_KERNEL;
  Input values, gradient;
  Table table;

  template <int L>
  CAFFE_INLINE Array<Pack<L>, 2> at(Index, Index item, Index pixel, Index c) const {
    const Pack<L> dy = gradient.load<L>(item, pixel, c);
    return {dy, dy * (values.load<L>(item, pixel, c) - table.column<L>(c)(kMean))};
  }
};

struct NormaliseGradient {
  CAFFE_KERNEL;
  Input values, gradient;
  Table forward, backward;
  Epilogue to;

  template <int L>
  CAFFE_INLINE void at(Index item, Index pixel, Index c) const {
    to.store(item, pixel, c,
             gradient_before_normalising(gradient.load<L>(item, pixel, c),
                                         values.load<L>(item, pixel, c), forward.column<L>(c),
                                         backward.column<L>(c)));
  }
};

struct NormaliseBias {
  CAFFE_KERNEL;
  Table table;
  const float* from;  // may be null
  float* to;

  CAFFE_INLINE void operator()(Index c) const {
    to[c] = normalised(from ? from[c] : 0,
                       [&](int row) { return table.values[row * table.channels + c]; });
  }
};

}  // namespace caffe

#ifndef CAFFE_DEVICE_CODE

#include "caffe/ops/convolve.hpp"
#include "caffe/ops/normalise.hpp"

namespace caffe {
namespace {

// The operator's parameters start at `first`.
BatchStatistics statistics_of(const Normalise& op, const Ports& ports, size_t first, float* table) {
  const auto param = [&](int place) {
    return place >= 0 && first + place < ports.param.size() ? &ports.param[first + place] : nullptr;
  };
  const auto statistic = [&](int place, size_t top) {
    return param(place) ? *param(place) : top < ports.top.size() ? ports.top[top] : Port{};
  };
  const auto [mean, variance, weight, scale, shift] = op.places;
  const Port running[] = {statistic(mean, 1), statistic(variance, 2), statistic(weight, 3)};
  return {op.settings, running, param(scale), param(shift), table};
}

class NormalisedConvolution final : public Operator {
 public:
  NormalisedConvolution(Convolve convolution, int params, Normalise normalise)
      : convolution_(std::move(convolution)), params_(params), normalise_(std::move(normalise)) {}

  OperatorTraits operator_traits() const override { return convolution_.operator_traits(); }

  void forward(Recorder& recorder, const Ports& ports) const override {
    const Index channels = normalise_.settings.channels;
    Ports own = ports;
    if (convolution_.has_slopes) own.param.pop_back();
    const BatchStatistics statistics = statistics_of(
        normalise_, own, params_, recorder.scratch(normalise_.settings.table_floats()));
    statistics.recall(recorder);
    float* const bias = recorder.scratch(channels);
    recorder.map(channels, NormaliseBias{statistics.table(),
                                         params_ > 1 ? ports.param[1].data : nullptr, bias});
    convolution_.forward(recorder, ports, {bias, statistics.table().values + kFactor * channels});
  }

 private:
  Convolve convolution_;
  int params_;
  Normalise normalise_;
};

}  // namespace

BatchNormSettings BatchNormSettings::from(const Params& params, Phase phase, Index channels) {
  return {channels, params.real("eps"), params.real("moving_average_fraction"),
          params.has("use_global_stats") ? params.flag("use_global_stats") : phase == Phase::kTest};
}

void BatchStatistics::measure(Recorder& recorder, Index items, Index pixels, Input x) const {
  measure(recorder, items, pixels, Moments{x}, items * pixels, x);
}

void BatchStatistics::recall(Recorder& recorder) const {
  recorder.map(settings_.channels,
               RecallStatistics{settings_.channels,
                                settings_.eps,
                                blobs(),
                                {running_.mean, running_.variance, running_.weight},
                                table_});
}

void BatchStatistics::backward(Recorder& recorder, Index items, Index pixels, Input x,
                               Input gradient, Epilogue to) const {
  const Table slopes =
      differentiate(recorder, items, pixels, GradientMoments{x, gradient, table()}, items * pixels);
  if (!to.tensor.data) return;
  map_pixels(recorder, items, {settings_.channels, pixels}, to.tensor,
             NormaliseGradient{x, gradient, table(), slopes, to});
}

OperatorTraits Normalise::operator_traits() const {
  return {.any_layout = true,
          .absorbs_rectifiers = true,
          .workspace = settings.table_floats(),
          .by_item = settings.uses_stored};
}

void Normalise::forward(Recorder& recorder, const Ports& ports) const {
  const Port& bottom = ports.bottom[0];
  const Index items = bottom.shape.size_or_one(0);
  const BatchStatistics statistics = statistics_of(*this, ports, 0, ports.workspace);
  statistics.measure(recorder, items, bottom.geometry().pixels, bottom.read_data());
  const Epilogue y = ports.top[0].write_data();
  map_pixels(recorder, items, bottom.geometry(), y.tensor,
             NormaliseChannels{bottom.read_data(), statistics.table(), y});
}

void Normalise::backward(Recorder& recorder, const Ports& ports) const {
  const Port& bottom = ports.bottom[0];
  statistics_of(*this, ports, 0, ports.workspace)
      .backward(recorder, bottom.shape.size_or_one(0), bottom.geometry().pixels, bottom.read_data(),
                ports.top[0].read_diff(), bottom.wants_gradient ? bottom.write_diff() : Epilogue{});
}

OperatorPtr Normalise::after(const Convolve& convolution, int convolution_params) const {
  return std::make_shared<NormalisedConvolution>(convolution, convolution_params, *this);
}

}  // namespace caffe

#endif
