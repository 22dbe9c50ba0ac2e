#include "layers/shape/transposition.hpp"

namespace caffe {

// YOLOv2's layer. It has the shapes of space-to-depth, but Darknet's own order of elements.
class ReorgLayer : public Layer {
 public:
  OperatorTraits operator_traits() const override { return {.any_layout = true}; }

  void reshape(const Blobs& bottom, const Blobs& top) override {
    const Params& own = params().message("reorg_param");
    const Shape& shape = bottom[0]->shape();
    require_images(shape);
    const Index s = own.integer("stride"), items = shape[0], channels = shape[1], height = shape[2],
                width = shape[3];
    require(s > 0, "stride is missing or zero");
    require(s <= channels && channels % (s * s) == 0, "the square of stride ", s,
            " must divide the bottom's ", channels, " channels");
    const Index fewer = channels / (s * s);
    if (own.flag("reverse")) {
      transposition_ = {{items, s, s, fewer, height, width}, {0, 3, 4, 1, 5, 2}};
      return top[0]->reshape({items, fewer, height * s, width * s});
    }
    require(height % s == 0 && width % s == 0, "stride ", s,
            " must divide the height and width of the bottom, of shape ", shape);
    transposition_ = {{items, fewer, height, s, width, s}, {0, 3, 5, 1, 2, 4}};
    top[0]->reshape({items, channels * s * s, height / s, width / s});
  }

  void forward(Recorder& recorder, const Ports& ports) const override {
    const Port &bottom = ports.bottom[0], &top = ports.top[0];
    move(recorder, transposition_, {bottom.shape, bottom.data, bottom.data_channels_last},
         {top.shape, top.data, top.data_channels_last});
  }

  void backward(Recorder& recorder, const Ports& ports) const override {
    const Port &bottom = ports.bottom[0], &top = ports.top[0];
    if (!bottom.wants_gradient) return;
    move(recorder, transposition_.inverse(), {top.shape, top.diff, top.diff_channels_last},
         {bottom.shape, bottom.diff, bottom.diff_channels_last});
  }

 private:
  struct Side {
    Shape shape;
    float* values;
    bool channels_last;
  };

  // The transposition's axes cut across those of the blobs, so it needs Caffe's layout. Changing
  // that here, for a small blob, spares the layers around it.
  static void move(Recorder& recorder, const Transposition& transposition, const Side& from,
                   const Side& to) {
    const auto plain = [&](const Side& side) {
      return side.channels_last ? recorder.scratch(side.shape.count()) : side.values;
    };
    const auto unmoved = [](const Side& side) { return Transposition{side.shape, {0, 1, 2, 3}}; };
    float *const source = plain(from), *const target = plain(to);
    unmoved(from).between(from.channels_last, false).record(recorder, from.values, source);
    transposition.record(recorder, source, target);
    unmoved(to).between(false, to.channels_last).record(recorder, target, to.values);
  }

  Transposition transposition_;
};

REGISTER_LAYER_CLASS(Reorg);

}  // namespace caffe
