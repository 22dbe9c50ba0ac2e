#include "layers/attention/kernels.hpp"

namespace caffe::attention {

// Row r of the result is row order[r] of the source, or zero if that is negative.
struct GatherRows {
  CAFFE_KERNEL;
  Index length;
  const int* order;
  const float* from;
  float* to;

  CAFFE_INLINE void operator()(Index, Index row, Index i) const {
    to[row * length + i] = order[row] < 0 ? 0 : from[order[row] * length + i];
  }
};

struct AddToRows {
  CAFFE_KERNEL;
  Index length;
  const int* order;
  const float* from;
  Accumulator to;

  CAFFE_INLINE void operator()(Index, Index row, Index i) const {
    if (order[row] >= 0) to.add(order[row] * length + i, from[row * length + i]);
  }
};

struct GatherChannels {
  CAFFE_KERNEL;
  const int* order;
  Input from;
  Epilogue to;

  template <int L>
  CAFFE_INLINE void at(Index item, Index pixel, Index c) const {
    alignas(16) float values[L];
    CAFFE_UNROLL
    for (int i = 0; i < L; ++i) {
      const Index source = order[c + i];
      values[i] = source < 0 ? 0 : from.data[from.offset(item, pixel, source)];
    }
    to.store(item, pixel, c, Pack<L>::load(values));
  }
};

struct AddHalves {
  CAFFE_KERNEL;
  Input mixed;
  Table norm;
  Epilogue to;

  template <int L>
  CAFFE_INLINE void at(Index item, Index pixel, Index c) const {
    const auto half = [&](Index channel) {
      return normalised(mixed.load<L>(item, pixel, channel), norm.column<L>(channel));
    };
    to.store(item, pixel, c, half(c) + half(mixed.channels / 2 + c));
  }
};

// Both halves have the output's gradient. A half is a multiple of 32 channels, so no pack spans
// both.
struct HalvesGradientMoments {
  CAFFE_KERNEL;
  Input mixed, gradient;
  Table norm;

  template <int L>
  CAFFE_INLINE Array<Pack<L>, 2> at(Index, Index item, Index pixel, Index c) const {
    const Pack<L> dy =
        gradient.load<L>(item, pixel, c < gradient.channels ? c : c - gradient.channels);
    return {dy, dy * (mixed.load<L>(item, pixel, c) - norm.column<L>(c)(kMean))};
  }
};

struct SumRelativeGradient {
  CAFFE_KERNEL;
  Workgroups workgroups;
  Index count;
  const int* order;
  const float* sums;
  Accumulator gradient;

  template <class Team>
  CAFFE_INLINE void operator()(Index i, Team team) const {
    if (order[i] < 0) return;
    Quad total{};
    for (Index workgroup = team.rank; workgroup < workgroups.count; workgroup += team.size) {
      for (int lane = 0; lane < workgroups.lanes; lane += 4)
        total = total + Quad::load(sums + (workgroup * count + i) * workgroups.lanes + lane);
    }
    const float sum = team.sum(total.lanes[0] + total.lanes[1] + total.lanes[2] + total.lanes[3]);
    if (team.rank == 0) gradient.add(order[i], sum);
  }
};

}  // namespace caffe::attention

#ifndef CAFFE_DEVICE_CODE

#include <algorithm>
#include <numeric>

#include "caffe/filler.hpp"
#include "caffe/ops/convolve.hpp"
#include "layers/attention/orders.hpp"

namespace caffe {

using namespace attention;

// Wang and others' position-sensitive attention along one axis (arXiv 2003.07853), with the
// projection before it and its three batch norms.
class AxialAttentionLayer : public Layer {
  enum Norm { kProjection, kLogits, kOutput, kNorms };
  // The projection and R, a scale and a shift for each batch norm, then the running sums of each.
  static constexpr int kFirstScale = 2, kFirstSum = kFirstScale + 2 * kNorms;

 public:
  LayerTraits traits() const override { return {.tops = {1, 2}, .statistics = 3 * kNorms}; }
  OperatorTraits operator_traits() const override {
    return {.any_layout = true,
            .absorbs_rectifiers = true,
            .workspace = table_start(kNorms),
            .more_workspaces = {pixels() * geometry_.channels(), pixels() * geometry_.channels()}};
  }

  void setup(const Blobs& bottom, const Blobs&) override {
    const Shape& input = bottom[0]->shape();
    require_images(input);
    inputs_ = input[1];
    outputs_ = own().has("num_output") ? own().integer("num_output") : inputs_;
    heads_ = own().integer("heads");
    require(heads_ > 0 && outputs_ > 0 && inputs_ > 0 && outputs_ % (2 * heads_) == 0,
            "each of the ", heads_, " heads needs an even share of the ", outputs_,
            " output channels");
    require(!interleaves() || heads_ % 4 == 0,
            "quaternion_output needs a multiple of 4 heads, not ", heads_);
    const Index size = outputs_ / heads_;
    geometry_.head_quads = ceil_div(heads_, 4);
    geometry_.key_size = round_up(size / 2, 4);
    fit(input);
    require(geometry_.length() <= kMostPositions, "attention spans at most ", kMostPositions,
            " pixels, not ", geometry_.length());

    add_weights({2 * outputs_, inputs_}, "weight_filler", inputs_);
    add_weights({2 * size, 2 * geometry_.length() - 1}, "relative_filler", size);
    const Index channels[] = {2 * outputs_, kTerms * heads_, 2 * outputs_};
    for (const Index count : channels) {
      std::fill_n(add_blob({count}).data()->write(), count, 1.f);
      add_blob({count});
    }
    for (const Index count : channels) {
      for (const Index length : {count, count, Index(1)}) add_blob({length});
    }
  }

  void reshape(const Blobs& bottom, const Blobs& top) override {
    const Shape& input = bottom[0]->shape();
    require_images(input);
    require_channels(*bottom[0], inputs_);
    const Index length = input[along_height() ? 2 : 3];
    require(length <= span(), "the layer has learned positions for ", span(),
            " pixels, but the bottom, of shape ", input, ", has ", length, " along its axis");
    fit(input);
    top[0]->reshape({input[0], outputs_, input[2], input[3]}, {.quaternions = interleaves()});
    if (top.size() > 1) top[1]->reshape({input[0], heads_ * length, input[2], input[3]});
  }

  void forward(Recorder& recorder, const Ports& ports) const override {
    if (geometry_.items == 0) return;
    const Orders orders = this->orders();
    const Operands operands = this->operands(recorder, ports);
    float *const projected = ports.more_workspaces[0], *const mixed = ports.more_workspaces[1];
    projection().forward(recorder, projection_ports(recorder, ports, nullptr, nullptr));
    statistics(recorder, ports, kProjection)
        .measure(recorder, pixels(), 1, rows(projected).readonly());

    const BatchStatistics logits = statistics(recorder, ports, kLogits);
    float* const sums = recorder.scratch(sum_count());
    recorder.map_workgroups(workgroups(recorder, 1), MeasureLogits{operands, sums}, cycles(1));
    logits.measure(recorder, geometry_.sequences(), 1, sequence_sums(sums), logit_count());

    const Index weight_count = 4 * geometry_.head_quads * geometry_.length();
    float* const weights =
        ports.top.size() > 1 ? recorder.scratch(pixels() * weight_count) : nullptr;
    recorder.map_workgroups(workgroups(recorder, 1),
                            Attend{operands, logits.table(), mixed, weights}, cycles(2));
    if (weights)
      gather(recorder, orders.weights(), image(weights, weight_count).readonly(),
             ports.top[1].write_data());

    const BatchStatistics output = statistics(recorder, ports, kOutput);
    output.measure(recorder, pixels(), 1, rows(mixed).readonly());
    const Index half = geometry_.channels() / 2;
    const Epilogue top = ports.top[0].write_data();
    const Epilogue sum = orders.output_is_in_order()
                             ? top
                             : Epilogue{image(recorder.scratch(pixels() * half), half)};
    map_pixels(recorder, geometry_.items, {half, area()}, sum.tensor,
               AddHalves{image(mixed, 2 * half).readonly(), output.table(), sum});
    if (!orders.output_is_in_order())
      gather(recorder, inverse(orders.output(), outputs_), sum.tensor.readonly(), top);
  }

  void backward(Recorder& recorder, const Ports& ports) const override {
    if (geometry_.items == 0) return;
    const Orders orders = this->orders();
    const Operands operands = this->operands(recorder, ports);
    const Index channels = geometry_.channels();
    float* const mixed = ports.more_workspaces[1];

    Input outer = ports.top[0].read_diff();
    if (!orders.output_is_in_order() || outer.channel_stride != 1) {
      const Tensor<float> ordered = image(recorder.scratch(pixels() * channels / 2), channels / 2);
      gather(recorder, orders.output(), outer, {ordered});
      outer = ordered.readonly();
    }
    const BatchStatistics output = statistics(recorder, ports, kOutput),
                          logits = statistics(recorder, ports, kLogits);
    const Table output_slopes = output.differentiate(
        recorder, geometry_.items, area(),
        HalvesGradientMoments{image(mixed, channels).readonly(), outer, output.table()}, pixels());

    const Workgroups workgroups = this->workgroups(recorder, 2);
    const Gradients gradients{
        recorder.scratch(pixels() * channels),
        recorder.scratch(workgroups.count * workgroups.lanes * geometry_.relative_count())};
    float* const sums = recorder.scratch(sum_count());
    recorder.map_workgroups(workgroups,
                            AttendGradient{operands, logits.table(), output.table(), output_slopes,
                                           mixed, outer.data, gradients, sums},
                            cycles(5));
    const Table logit_slopes = logits.differentiate(recorder, geometry_.sequences(), 1,
                                                    sequence_sums(sums), logit_count());
    if (!settings(kLogits).uses_stored) {
      recorder.map_workgroups(workgroups,
                              VarianceGradient{operands, logits.table(), logit_slopes, gradients},
                              cycles(3));
    }
    if (ports.param[1].wants_gradient) {
      recorder.map(geometry_.relative_count(),
                   SumRelativeGradient{workgroups, geometry_.relative_count(),
                                       recorder.constant(orders.relative()), gradients.relative,
                                       recorder.accumulator(ports.param[1].diff)},
                   workgroups.count, workgroups.count * workgroups.lanes);
    }

    const Tensor<float> gradient = rows(gradients.projected);
    statistics(recorder, ports, kProjection)
        .backward(recorder, pixels(), 1, rows(ports.more_workspaces[0]).readonly(),
                  gradient.readonly(), {gradient});
    float* const step =
        ports.param[0].wants_gradient ? recorder.fresh_gradient(channels * inputs_) : nullptr;
    projection().backward(recorder, projection_ports(recorder, ports, gradient.data, step));
    if (!step) return;
    recorder.map(Extent{1, channels, inputs_},
                 AddToRows{inputs_, recorder.constant(orders.projection()), step,
                           recorder.accumulator(ports.param[0].diff)});
  }

 private:
  // Each workgroup holds a square of weights.
  static constexpr Index kMostPositions = 2048;

  const Params& own() const { return params().message("axial_attention_param"); }
  bool interleaves() const { return own().flag("quaternion_output"); }
  bool along_height() const { return own().string("axis") == "HEIGHT"; }
  Index span() const { return (blobs()[1]->shape()[1] + 1) / 2; }
  Index area() const { return geometry_.lines * geometry_.length(); }
  Index pixels() const { return geometry_.items * area(); }
  Index logit_count() const { return pixels() * geometry_.length(); }
  Index sum_count() const { return 2 * geometry_.sequences() * settings(kLogits).channels; }
  Index cycles(Index products) const {
    return products * logit_count() * geometry_.channels() / 32;
  }
  Orders orders() const { return {geometry_, heads_, outputs_ / heads_, span(), interleaves()}; }

  void fit(const Shape& input) {
    geometry_.items = input[0];
    geometry_.positions = input[along_height() ? 2 : 3];
    geometry_.lines = input[along_height() ? 3 : 2];
    geometry_.position_step = along_height() ? input[3] : 1;
    geometry_.line_step = along_height() ? 1 : input[3];
  }

  void add_weights(const Shape& shape, std::string_view filler, Index fan) {
    Blob& blob = add_blob(shape);
    const Random random = draw_random();
    if (own().has(filler)) return Filler(own().message(filler), shape).fill(blob, random);
    float* const values = blob.data()->write();
    for (Index i = 0; i < blob.count(); ++i)
      values[i] = random.fork(i).normal() / sqrtf(float(fan));
  }

  Tensor<float> image(float* values, Index channels) const {
    return {values, channels, area() * channels, 1, channels};
  }
  Tensor<float> rows(float* values) const {
    return {values, geometry_.channels(), geometry_.channels(), 1, 0};
  }

  SequenceSums sequence_sums(const float* sums) const {
    const Index channels = settings(kLogits).channels;
    return {{sums, channels, 2 * channels, 1, channels}};
  }

  void gather(Recorder& recorder, std::vector<int> order, Input from, Epilogue to) const {
    order.resize(round_up(std::ssize(order), 4), -1);
    map_pixels(recorder, geometry_.items, {to.tensor.channels, area()}, to.tensor,
               GatherChannels{recorder.constant(order), from, to});
  }

  const float* arranged(Recorder& recorder, const Port& blob, const std::vector<int>& order,
                        Index length) const {
    return recorder.once(text("arranged ", blob.data, ' ', this), [&] {
      float* const result = recorder.scratch(std::ssize(order) * length);
      recorder.map(Extent{1, std::ssize(order), length},
                   GatherRows{length, recorder.constant(order), blob.data, result});
      return result;
    });
  }

  Workgroups workgroups(const Recorder& recorder, int blocks) const {
    // A long loop gets the narrowest workgroups, which suit any batch.
    return recorder.backend()->workgroups(
        geometry_.quads(), geometry_.slots(blocks),
        recorder.any_size() ? kGpuBlockThreads : geometry_.length());
  }

  BatchNormSettings settings(Norm norm) const {
    return BatchNormSettings::from(
        own(), phase(), norm == kLogits ? 4 * kTerms * geometry_.head_quads : geometry_.channels());
  }
  Index table_start(int norm) const {
    return norm == 0 ? 0 : table_start(norm - 1) + settings(Norm(norm - 1)).table_floats();
  }

  BatchStatistics statistics(Recorder& recorder, const Ports& ports, Norm norm) const {
    const Orders orders = this->orders();
    const Port* const scale = &ports.param[kFirstScale + 2 * norm];
    return {settings(norm),
            &ports.param[kFirstSum + 3 * norm],
            scale,
            scale + 1,
            ports.workspace + table_start(norm),
            recorder.constant(norm == kProjection ? orders.projection()
                              : norm == kLogits   ? orders.logits()
                                                  : orders.mixed())};
  }

  Operands operands(Recorder& recorder, const Ports& ports) const {
    return {geometry_,
            ports.more_workspaces[0],
            {ports.workspace, geometry_.channels()},
            arranged(recorder, ports.param[1], orders().relative(), 1)};
  }

  Convolve projection() const {
    Convolve product = dense(geometry_.items, inputs_, geometry_.channels());
    product.shape.window.axes[2] = {area(), area()};
    return product;
  }

  Ports projection_ports(Recorder& recorder, const Ports& ports, float* gradient,
                         float* weight_gradient) const {
    const Port projected{{geometry_.items, geometry_.channels(), area()},
                         ports.more_workspaces[0],
                         gradient,
                         false,
                         true,
                         true};
    const Port weights{
        {geometry_.channels(), inputs_},
        const_cast<float*>(arranged(recorder, ports.param[0], orders().projection(), inputs_)),
        weight_gradient,
        weight_gradient != nullptr};
    return {ports.bottom, {projected}, {weights}, nullptr};
  }

  Index inputs_ = 0, outputs_ = 0, heads_ = 0;
  Geometry geometry_{};
};

REGISTER_LAYER_CLASS(AxialAttention);

}  // namespace caffe

#endif
