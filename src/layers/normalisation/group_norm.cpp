// Sums over each item's pixels come first, for each channel, so that any layout will do. All else
// but the last loop works on tables of items by channels.
#include "caffe/channelwise.hpp"
#include "layers/rows.hpp"

namespace caffe {

// Some such tables, one after another.
template <class T>
struct ItemTables {
  T* values;
  Index items, channels;

  CAFFE_INLINE Role role_of(int field) const { return field == 2 ? Role::kFixed : Role::kSize; }

  CAFFE_INLINE T& at(int table, Index item, Index c) const {
    return values[(table * items + item) * channels + c];
  }
  template <int L>
  CAFFE_INLINE Pack<L> load(int table, Index item, Index c) const {
    return per_channel(&at(table, item, 0), channels).template load<L>(0, 0, c);
  }
  CAFFE_INLINE ItemTables<const T> readonly() const { return {values, items, channels}; }
};

// What the forward pass leaves in its tables.
enum GroupStatistic { kGroupMean, kGroupFactor, kScaledFactor };

struct StoreItemSums {
  CAFFE_KERNEL;
  ItemTables<float> sums;

  CAFFE_INLINE void operator()(Index item, Index c, Array<float, 2> totals) const {
    sums.at(0, item, c) = totals[0], sums.at(1, item, c) = totals[1];
  }
};

// Distances from the first pixel and their squares, which a large mean does not drown.
struct DistancesFromFirst {
  CAFFE_KERNEL;
  Input values;

  template <int L>
  CAFFE_INLINE Array<Pack<L>, 2> at(Index item, Index, Index pixel, Index c) const {
    const Pack<L> distance = values.load<L>(item, pixel, c) - values.load<L>(item, 0, c);
    return {distance, distance * distance};
  }
};

struct GroupMoments {
  CAFFE_KERNEL;
  Index members;
  float per_pixel, eps;
  Input values;
  ItemTables<const float> sums;
  const float* scale;
  ItemTables<float> statistics;

  template <class Team>
  CAFFE_INLINE void operator()(Index, Index item, Index group, Team team) const {
    const Index first = group * members;
    const auto mean_of = [&](Index c) {
      return values.data[values.offset(item, 0, c)] + sums.at(0, item, c) * per_pixel;
    };
    const float mean = row_mean(team, members, [&](Index i) { return mean_of(first + i); });
    const float variance = row_mean(team, members, [&](Index i) {
      const float shift = sums.at(0, item, first + i) * per_pixel,
                  apart = mean_of(first + i) - mean;
      return max(sums.at(1, item, first + i) * per_pixel - shift * shift, 0.f) + apart * apart;
    });
    const float factor = 1 / sqrtf(variance + eps);
    for (Index c = first + team.rank; c < first + members; c += team.size) {
      statistics.at(kGroupMean, item, c) = mean;
      statistics.at(kGroupFactor, item, c) = factor;
      statistics.at(kScaledFactor, item, c) = scale ? factor * scale[c] : factor;
    }
  }
};

struct NormaliseGroups {
  CAFFE_KERNEL;
  Input from;
  ItemTables<const float> statistics;
  const float* shift;
  Epilogue to;

  template <int L>
  CAFFE_INLINE void at(Index item, Index pixel, Index c) const {
    const Pack<L> value = (from.load<L>(item, pixel, c) - statistics.load<L>(kGroupMean, item, c)) *
                          statistics.load<L>(kScaledFactor, item, c);
    to.store(item, pixel, c,
             shift ? value + per_channel(shift, from.channels).load<L>(0, 0, c) : value);
  }
};

// The gradient, and its product with the centred value.
struct GroupGradientTerms {
  CAFFE_KERNEL;
  Input values, gradient;
  ItemTables<const float> statistics;

  template <int L>
  CAFFE_INLINE Array<Pack<L>, 2> at(Index item, Index, Index pixel, Index c) const {
    const Pack<L> dy = gradient.load<L>(item, pixel, c);
    return {dy, dy * (values.load<L>(item, pixel, c) - statistics.load<L>(kGroupMean, item, c))};
  }
};

// What a group takes off each gradient: a constant, and a multiple of the centred value.
struct GroupCorrections {
  CAFFE_KERNEL;
  Index members;
  float per_pixel;
  ItemTables<const float> sums, statistics;
  ItemTables<float> corrections;

  template <class Team>
  CAFFE_INLINE void operator()(Index, Index item, Index group, Team team) const {
    const Index first = group * members;
    const auto mean = [&](int table) {
      return per_pixel * row_mean(team, members, [&](Index i) {
               return sums.at(table, item, first + i) *
                      statistics.at(kScaledFactor, item, first + i);
             });
    };
    const float factor = statistics.at(kGroupFactor, item, first);
    const float shared = mean(0), along = mean(1) * factor * factor;
    for (Index c = first + team.rank; c < first + members; c += team.size)
      corrections.at(0, item, c) = shared, corrections.at(1, item, c) = along;
  }
};

struct NormaliseGroupsGradient {
  CAFFE_KERNEL;
  Input values, from;
  ItemTables<const float> statistics, corrections;
  Epilogue to;

  template <int L>
  CAFFE_INLINE void at(Index item, Index pixel, Index c) const {
    const Pack<L> centred =
        values.load<L>(item, pixel, c) - statistics.load<L>(kGroupMean, item, c);
    to.store(item, pixel, c,
             from.load<L>(item, pixel, c) * statistics.load<L>(kScaledFactor, item, c) -
                 corrections.load<L>(0, item, c) - centred * corrections.load<L>(1, item, c));
  }
};

struct GroupParameterGradients {
  CAFFE_KERNEL;
  ItemTables<const float> sums, statistics;
  Accumulator scale, shift;

  template <class Team>
  CAFFE_INLINE void operator()(Index c, Team team) const {
    const float of_shift = row_sum(team, sums.items, [&](Index n) { return sums.at(0, n, c); });
    const float of_scale = row_sum(team, sums.items, [&](Index n) {
      return sums.at(1, n, c) * statistics.at(kGroupFactor, n, c);
    });
    if (team.rank == 0 && scale.data) scale.add(c, of_scale);
    if (team.rank == 0 && shift.data) shift.add(c, of_shift);
  }
};

}  // namespace caffe

#ifndef CAFFE_DEVICE_CODE

#include "layers/normalisation/affine_norm.hpp"

namespace caffe {

class GroupNormLayer : public AffineNormLayer {
 public:
  TypeTraits type_traits() const override { return {.keeps_positions = true}; }
  OperatorTraits operator_traits() const override {
    return {.any_layout = true, .absorbs_rectifiers = true, .workspace = 3 * items_ * channels_};
  }

  void setup(const Blobs& bottom, const Blobs&) override {
    const Params& own = params().message("group_norm_param");
    channels_ = bottom[0]->shape().size_or_one(1), groups_ = own.integer("group");
    require(groups_ > 0 && channels_ % groups_ == 0, "group ", groups_,
            " must divide the bottom's ", channels_, " channels");
    create_parameters(own, {channels_});
  }

  void reshape(const Blobs& bottom, const Blobs& top) override {
    const Shape& shape = bottom[0]->shape();
    require(shape.axes() >= 2 && shape.count(1) > 0, "a bottom of shape ", shape,
            " has no channels to normalise");
    require_channels(*bottom[0], channels_);
    items_ = shape[0], pixels_ = shape.count(2);
    top[0]->reshape_like(*bottom[0]);
  }

  void forward(Recorder& recorder, const Ports& ports) const override {
    const Input from = ports.bottom[0].read_data();
    const Epilogue to = ports.top[0].write_data();
    const ItemTables<float> statistics = tables(ports.workspace);
    map_groups(recorder, GroupMoments{members(), per_pixel(), eps_, from,
                                      sum_pixels(recorder, DistancesFromFirst{from}),
                                      parameter(ports, 0), statistics});
    map_pixels(recorder, items_, {channels_, pixels_}, to.tensor,
               NormaliseGroups{from, statistics.readonly(), parameter(ports, 1), to});
  }

  void backward(Recorder& recorder, const Ports& ports) const override {
    const Port& bottom = ports.bottom[0];
    const Input values = bottom.read_data(), from = ports.top[0].read_diff();
    const auto statistics = tables(ports.workspace).readonly();
    const auto sums = sum_pixels(recorder, GroupGradientTerms{values, from, statistics});
    recorder.map(channels_,
                 GroupParameterGradients{sums, statistics, gradient(recorder, ports, 0),
                                         gradient(recorder, ports, 1)},
                 max(items_, 1));
    if (!bottom.wants_gradient) return;
    const ItemTables<float> corrections = tables(recorder.scratch(2 * items_ * channels_));
    map_groups(recorder, GroupCorrections{members(), per_pixel(), sums, statistics, corrections});
    const Epilogue to = bottom.write_diff();
    map_pixels(recorder, items_, {channels_, pixels_}, to.tensor,
               NormaliseGroupsGradient{values, from, statistics, corrections.readonly(), to});
  }

 private:
  Index members() const { return channels_ / groups_; }
  float per_pixel() const { return 1 / float(pixels_); }
  ItemTables<float> tables(float* values) const { return {values, items_, channels_}; }

  template <class Term>
  ItemTables<const float> sum_pixels(Recorder& recorder, const Term& term) const {
    const ItemTables<float> sums = tables(recorder.scratch(2 * items_ * channels_));
    sum_channels(recorder, 1, {channels_, pixels_}, items_, term, StoreItemSums{sums});
    return sums.readonly();
  }

  template <class F>
  void map_groups(Recorder& recorder, const F& functor) const {
    recorder.map(Extent{1, items_, groups_}, functor, members(), 16 * members());
  }

  Index items_ = 0, channels_ = 0, pixels_ = 0, groups_ = 1;
};

REGISTER_LAYER_CLASS(GroupNorm);

}  // namespace caffe

#endif
