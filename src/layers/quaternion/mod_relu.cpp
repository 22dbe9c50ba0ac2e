#include "caffe/channelwise.hpp"

namespace caffe {

// A quaternion's direction, and by how much its magnitude is multiplied.
template <int L>
struct Shrinkage {
  Pack<L> direction, factor;

  static CAFFE_INLINE Shrinkage of(Pack<L> q, const float* bias, Index c) {
    const Pack<L> inverse = inverse_norm(q);
    return {q * inverse, spread_over_quads<L>(bias + c / 4, 1) * inverse + 1.f};
  }
  CAFFE_INLINE Pack<L> if_open(Pack<L> value) const {
    return where_negative(factor, value * 0.f, value);
  }
};

struct Shrink {
  CAFFE_KERNEL;
  Input from;
  const float* bias;
  Tensor<float> to;

  template <int L>
  CAFFE_INLINE void at(Index item, Index pixel, Index c) const {
    const Pack<L> q = from.load<L>(item, pixel, c);
    const auto shrinkage = Shrinkage<L>::of(q, bias, c);
    to.store(item, pixel, c, shrinkage.if_open(q * shrinkage.factor));
  }
};

// Writes the bottom's gradient, if that is wanted, while it sums the bias's.
struct ShrinkGradient {
  CAFFE_KERNEL;
  Input values, gradient;
  const float* bias;
  Tensor<float> to;

  template <int L>
  CAFFE_INLINE Pack<L> at(Index, Index item, Index pixel, Index c) const {
    const auto shrinkage = Shrinkage<L>::of(values.load<L>(item, pixel, c), bias, c);
    const Pack<L> dy = shrinkage.if_open(gradient.load<L>(item, pixel, c));
    const Pack<L> along = dot(shrinkage.direction, dy);
    if (to.channels)
      to.store(item, pixel, c,
               dy * shrinkage.factor - shrinkage.direction * along * (shrinkage.factor - 1.f));
    return along;
  }
};

struct AddForEachQuaternion {
  CAFFE_KERNEL;
  Accumulator gradient;
  CAFFE_INLINE void operator()(Index, Index c, float total) const {
    if (gradient.data && c % 4 == 0) gradient.add(c / 4, total);
  }
};

}  // namespace caffe

#ifndef CAFFE_DEVICE_CODE

#include "caffe/filler.hpp"

namespace caffe {

// max(|q| + b, 0) q / |q|, after Arjovsky, Shah and Bengio (arXiv 1511.06464).
class ModReLULayer : public Layer {
 public:
  TypeTraits type_traits() const override { return kElementwise; }
  LayerTraits traits() const override { return {.in_place = true}; }
  OperatorTraits operator_traits() const override { return {.any_layout = true}; }

  void setup(const Blobs& bottom, const Blobs&) override {
    bottom[0]->require_quaternions();
    fill_or(add_blob({bottom[0]->shape()[1] / 4}), params().message("mod_relu_param"),
            "bias_filler", 0, draw_random());
  }

  void reshape(const Blobs& bottom, const Blobs& top) override {
    bottom[0]->require_quaternions();
    require_channels(*bottom[0], 4 * blobs()[0]->count());
    top[0]->reshape(bottom[0]->shape(), {.quaternions = true});
  }

  void forward(Recorder& recorder, const Ports& ports) const override {
    const Port& top = ports.top[0];
    const Tensor<float> to = top.write_data().tensor;
    map_pixels(recorder, top.shape[0], top.geometry(), to,
               Shrink{ports.bottom[0].read_data(), ports.param[0].data, to});
  }

  void backward(Recorder& recorder, const Ports& ports) const override {
    const Port &bottom = ports.bottom[0], &bias = ports.param[0];
    sum_channels(
        recorder, bottom.shape[0], bottom.geometry(), 1,
        ShrinkGradient{bottom.read_data(), ports.top[0].read_diff(), bias.data,
                       bottom.wants_gradient ? bottom.write_diff().tensor : Tensor<float>{}},
        AddForEachQuaternion{bias.accumulator(recorder)});
  }
};

REGISTER_LAYER_CLASS(ModReLU);

}  // namespace caffe

#endif
