#include "caffe/channelwise.hpp"
#include "caffe/filler.hpp"
#include "ops/scale_items.hpp"

namespace caffe {

// Multiplies by or adds an operand that spans some of the bottom's axes: a second bottom, or else
// a learned blob.
class BroadcastLayer : public Layer {
 public:
  TypeTraits type_traits() const override { return kElementwise; }
  LayerTraits traits() const override { return {.bottoms = {1, 2}, .in_place = true}; }
  OperatorTraits operator_traits() const override {
    return {.any_layout = by_channel_,
            .absorbs_rectifiers = by_channel_,
            .scales_channels = by_channel_ && scales(),
            .by_item = by_channel_};
  }

  OperatorPtr lower() const override {
    return by_item_and_channel_ ? std::make_shared<ScaleItems>(1) : Layer::lower();
  }

  void setup(const Blobs& bottom, const Blobs&) override {
    const Shape& input = bottom[0]->shape();
    if (bottom.size() == 1) {
      const int axis = input.axis(own().integer("axis"));
      const Index axes = own().integer("num_axes");
      require(axes >= -1 && axis + axes <= input.axes(), "num_axes ", axes, " from axis ", axis,
              " does not fit the bottom, of shape ", input);
      const Shape shape = axes == -1 ? input.slice(axis) : input.slice(axis, axis + int(axes));
      fill_or(add_blob(shape), own(), "filler", scales(), draw_random());
    }
    if (!scales() || !own().flag("bias_term")) return;
    const Shape shape = (bottom.size() > 1 ? bottom[1] : blobs()[0])->shape();
    fill_or(add_blob(shape), own(), "bias_filler", 0, draw_random());
  }

  void reshape(const Blobs& bottom, const Blobs& top) override {
    const Shape &input = bottom[0]->shape(),
                &operand = (bottom.size() > 1 ? bottom[1] : blobs()[0])->shape();
    const int axis = operand.empty() ? 0 : input.axis(own().integer("axis")),
              end = axis + operand.axes();
    require(input.slice(axis, end) == operand &&
                (blobs().empty() || blobs().back()->shape() == operand),
            "an operand of shape ", operand, " does not fit the bottom, of shape ", input,
            ", from axis ", axis);
    items_ = input.count(0, axis);
    geometry_ = {operand.count(), input.count(end)};
    by_channel_ = bottom.size() == 1 && axis == 1 && end == 2;
    by_item_and_channel_ =
        scales() && blobs().empty() && axis == 0 && end >= 2 && operand.count(2) == 1;
    top[0]->reshape_like(*bottom[0]);
  }

  void forward(Recorder& recorder, const Ports& ports) const override {
    const auto [scale, shift] = operands(ports);
    apply(recorder, by_channel_ ? ports.top[0].shape[0] : items_,
          ports.bottom[0].read_data(geometry_), scale, shift, ports.top[0].write_data(geometry_));
  }

  void backward(Recorder& recorder, const Ports& ports) const override {
    const Port& bottom = ports.bottom[0];
    const Input gradient = ports.top[0].read_diff(geometry_);
    const auto [scale, shift] = operands(ports);
    for (const Port* operand : {scale, shift}) {
      if (!operand || !operand->wants_gradient) continue;
      const bool is_bottom = operand == &ports.bottom.back();
      sum_channels(recorder, items_, geometry_, 1,
                   Elements{gradient, operand == scale ? bottom.read_data(geometry_) : Input{}},
                   AddToGradient{is_bottom ? Accumulator{operand->diff, true}
                                           : recorder.accumulator(operand->diff)});
    }
    if (bottom.wants_gradient)
      apply(recorder, items_, gradient, scale, nullptr, bottom.write_diff(geometry_));
  }

 private:
  virtual bool scales() const = 0;
  const Params& own() const { return params().message(scales() ? "scale_param" : "bias_param"); }

  std::pair<const Port*, const Port*> operands(const Ports& ports) const {
    const Port* const first = ports.bottom.size() > 1 ? &ports.bottom[1] : &ports.param[0];
    if (!scales()) return {nullptr, first};
    return {first, own().flag("bias_term") ? &ports.param.back() : nullptr};
  }

  void apply(Recorder& recorder, Index items, Input from, const Port* scale, const Port* shift,
             Epilogue to) const {
    map_pixels(
        recorder, items, geometry_, to.tensor,
        Affine{from, nullptr, scale ? scale->data : nullptr, shift ? shift->data : nullptr, to});
  }

  Index items_ = 0;
  Port::Geometry geometry_{};
  bool by_channel_ = false, by_item_and_channel_ = false;
};

class ScaleLayer : public BroadcastLayer {
  bool scales() const override { return true; }
};

class BiasLayer : public BroadcastLayer {
  bool scales() const override { return false; }
};

REGISTER_LAYER_CLASS(Scale);
REGISTER_LAYER_CLASS(Bias);

}  // namespace caffe
