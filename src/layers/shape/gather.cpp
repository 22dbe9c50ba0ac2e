#include "caffe/channelwise.hpp"
#include "layers/loss/classes.hpp"

namespace caffe {

struct GatherRows {
  CAFFE_KERNEL;
  Labels rows;
  FaultReporter fault;
  Index length;
  const float *table, *bias;
  float* to;

  CAFFE_INLINE void operator()(Index, Index pick, Index i) const {
    const Index row = max(i == 0 ? rows.checked(pick, fault) : rows[pick], 0);
    to[pick * length + i] = table[row * length + i] + (bias ? bias[i] : 0);
  }
};

// Each call goes through all the picks for some columns, so repeated rows add up in a fixed order.
struct ScatterRows {
  CAFFE_KERNEL;
  Labels rows;
  Index picks;
  Input from;
  Tensor<float> table;

  template <int L>
  CAFFE_INLINE void at(Index, Index, Index, Index c) const {
    for (Index pick = 0; pick < picks; ++pick) {
      const Index row = rows[pick];
      if (row >= 0) table.store(row, 0, c, table.load<L>(row, 0, c) + from.load<L>(pick, 0, c));
    }
  }
};

}  // namespace caffe

#ifndef CAFFE_DEVICE_CODE

#include "caffe/filler.hpp"

namespace caffe {
namespace {

Labels rows_of(const Port& table, const Port& picks) {
  return {picks.data, table.shape[0], false, 0};
}

void gather(Recorder& recorder, const Port& table, const Port& picks, const float* bias,
            float* to) {
  const Index length = table.shape.count(1);
  const FaultReporter fault = recorder.check([rows = table.shape[0]](float index) {
    return text("index ", index, " is out of range: it must be a whole number from 0 to ",
                rows - 1);
  });
  recorder.map(Extent{1, picks.count(), length},
               GatherRows{rows_of(table, picks), fault, length, table.data, bias, to});
}

void scatter(Recorder& recorder, const Port& table, const Port& picks, const Port& top) {
  const Port::Geometry row{table.shape.count(1), 1};
  const Tensor<float> gradient = table.write_diff(row).tensor;
  recorder.map_channels(
      {1, 1, 1, row.channels}, gradient,
      ScatterRows{rows_of(table, picks), picks.count(), top.read_diff(row), gradient},
      picks.count());
}

}  // namespace

// Looks up a learned vector for each index.
class EmbedLayer : public Layer {
 public:
  LayerTraits traits() const override { return {.differentiable_bottoms = 0}; }

  void setup(const Blobs&, const Blobs&) override {
    const Params& own = params().message("embed_param");
    const Shape shape{own.integer("input_dim"), own.integer("num_output")};
    require(shape.count() > 0, "input_dim or num_output is missing or zero");
    fill_or(add_blob(shape), own, "weight_filler", 0, draw_random());
    if (own.flag("bias_term")) fill_or(add_blob({shape[1]}), own, "bias_filler", 0, draw_random());
  }

  void reshape(const Blobs& bottom, const Blobs& top) override {
    top[0]->reshape(bottom[0]->shape().followed_by({blobs()[0]->shape()[1]}));
  }

  void forward(Recorder& recorder, const Ports& ports) const override {
    const float* const bias = ports.param.size() > 1 ? ports.param[1].data : nullptr;
    gather(recorder, ports.param[0], ports.bottom[0], bias, ports.top[0].data);
  }

  void backward(Recorder& recorder, const Ports& ports) const override {
    const Port &table = ports.param[0], &picks = ports.bottom[0];
    if (table.wants_gradient) {
      recorder.started(table.diff, table.count());
      scatter(recorder, table, picks, ports.top[0]);
    }
    if (ports.param.size() == 1 || !ports.param[1].wants_gradient) return;
    const Port::Geometry row{table.shape[1], 1};
    sum_channels(recorder, picks.count(), row, 1, Elements{ports.top[0].read_diff(row)},
                 AddToGradient{recorder.accumulator(ports.param[1].diff)});
  }
};

// Picks items of the first bottom by the indices in the second.
class BatchReindexLayer : public Layer {
 public:
  LayerTraits traits() const override { return {.bottoms = {2, 2}, .differentiable_bottoms = 1}; }

  void reshape(const Blobs& bottom, const Blobs& top) override {
    require(
        bottom[0]->shape().axes() > 0 && bottom[0]->count() > 0 && bottom[1]->shape().axes() == 1,
        "the bottoms must be items and a list of indices, not ", bottom[0]->shape(), " and ",
        bottom[1]->shape());
    top[0]->reshape(bottom[1]->shape().followed_by(bottom[0]->shape().slice(1)));
  }

  void forward(Recorder& recorder, const Ports& ports) const override {
    gather(recorder, ports.bottom[0], ports.bottom[1], nullptr, ports.top[0].data);
  }

  void backward(Recorder& recorder, const Ports& ports) const override {
    const Port& items = ports.bottom[0];
    if (!items.wants_gradient) return;
    recorder.fill(items.count(), items.diff, 0);
    scatter(recorder, items, ports.bottom[1], ports.top[0]);
  }
};

REGISTER_LAYER_CLASS(Embed);
REGISTER_LAYER_CLASS(BatchReindex);

}  // namespace caffe

#endif
