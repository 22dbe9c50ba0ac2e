#include "caffe/channelwise.hpp"

namespace caffe {

// The mask is a function of the cursor, so the backward pass draws it again instead of storing it.
template <int Width>  // of what is dropped together
struct Drop {
  CAFFE_KERNEL;
  const Cursor* cursor;
  int passes_ago;
  Index items;
  float ratio, kept_factor;
  Input from;
  Tensor<float> to;

  template <int L>
  CAFFE_INLINE void at(Index item, Index pixel, Index c) const {
    const Random random = Random{cursor->seed}
                              .fork(cursor->passes - passes_ago)
                              .fork(cursor->in_batch(item, items))
                              .fork(pixel);
    alignas(16) float factors[L / Width];
    for (int i = 0; i < L / Width; ++i)
      factors[i] = random.uniform(c / Width + i) < ratio ? 0 : kept_factor;
    if constexpr (Width == 1) {
      to.store(item, pixel, c, from.load<L>(item, pixel, c) * Pack<L>::load(factors));
    } else {
      to.store(item, pixel, c, from.load<L>(item, pixel, c) * spread_over_quads<L>(factors, 1));
    }
  }
};

struct Attenuate {
  CAFFE_KERNEL;
  float factor;
  const float* from;
  float* to;
  CAFFE_INLINE void operator()(Index i) const { to[i] = from[i] * factor; }
};

#ifndef CAFFE_DEVICE_CODE

template <int Width>
class DroppingLayer : public Layer {
 public:
  TypeTraits type_traits() const override { return kElementwise; }
  LayerTraits traits() const override { return {.in_place = true}; }
  OperatorTraits operator_traits() const override {
    return {
        .any_layout = drops(), .same_layout = !drops(), .copies_data = !drops() && scales_train()};
  }

  void setup(const Blobs&, const Blobs&) override {
    ratio_ = params().message("dropout_param").real("dropout_ratio");
    require(ratio_ >= 0 && ratio_ < 1, "dropout_ratio must be at least 0 and below 1, not ",
            ratio_);
    if (drops()) create_cursor();
  }

  void reshape(const Blobs& bottom, const Blobs& top) override {
    if (Width == 4) bottom[0]->require_quaternions();
    top[0]->reshape_like(*bottom[0]);
  }

  void forward(Recorder& recorder, const Ports& ports) const override {
    const Port &bottom = ports.bottom[0], &top = ports.top[0];
    if (!drops()) return pass(recorder, top.count(), bottom.data, top.data);
    drop(recorder, top, 0, bottom.read_data(), top.write_data().tensor);
    recorder.map(1, AdvanceCursor{recorder.use<Cursor>(cursor())});
  }

  void backward(Recorder& recorder, const Ports& ports) const override {
    const Port &bottom = ports.bottom[0], &top = ports.top[0];
    if (!bottom.wants_gradient) return;
    if (!drops()) return pass(recorder, top.count(), top.diff, bottom.diff);
    drop(recorder, top, 1, top.read_diff(), bottom.write_diff().tensor);
  }

 private:
  bool drops() const { return phase() == Phase::kTrain; }
  bool scales_train() const { return params().message("dropout_param").flag("scale_train"); }

  void pass(Recorder& recorder, Index count, const float* from, float* to) const {
    scales_train() ? recorder.copy(count, from, to)
                   : recorder.map(count, Attenuate{1 - ratio_, from, to});
  }

  void drop(Recorder& recorder, const Port& port, int passes_ago, Input from,
            Tensor<float> to) const {
    const Index items = port.shape.size_or_one(0);
    map_pixels(recorder, items, port.geometry(), to,
               Drop<Width>{recorder.use<Cursor>(cursor()), passes_ago, items, ratio_,
                           scales_train() ? 1 / (1 - ratio_) : 1, from, to});
  }

  float ratio_ = 0;
};

using DropoutLayer = DroppingLayer<1>;
using QuaternionDropoutLayer = DroppingLayer<4>;

REGISTER_LAYER_CLASS(Dropout);
REGISTER_LAYER_CLASS(QuaternionDropout);

#endif

}  // namespace caffe
