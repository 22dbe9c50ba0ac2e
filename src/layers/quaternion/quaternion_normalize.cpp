#include "caffe/channelwise.hpp"

namespace caffe {

struct UnitQuaternions {
  CAFFE_KERNEL;
  Input from;
  Tensor<float> to;

  template <int L>
  CAFFE_INLINE void at(Index item, Index pixel, Index c) const {
    const Pack<L> q = from.load<L>(item, pixel, c);
    to.store(item, pixel, c, q * inverse_norm(q));
  }
};

struct UnitQuaternionsGradient {
  CAFFE_KERNEL;
  Input values, from;
  Tensor<float> to;

  template <int L>
  CAFFE_INLINE void at(Index item, Index pixel, Index c) const {
    const Pack<L> q = values.load<L>(item, pixel, c), gradient = from.load<L>(item, pixel, c);
    const Pack<L> inverse = inverse_norm(q), unit = q * inverse;
    to.store(item, pixel, c, (gradient - unit * dot(unit, gradient)) * inverse);
  }
};

}  // namespace caffe

#ifndef CAFFE_DEVICE_CODE

#include "layers/quaternion/quaternion_axis.hpp"

namespace caffe {

// q / |q|. Zero stays zero, and passes no gradient.
class QuaternionNormalizeLayer : public Layer {
 public:
  TypeTraits type_traits() const override { return kElementwise; }
  LayerTraits traits() const override { return {.in_place = true}; }
  OperatorTraits operator_traits() const override {
    return {.any_layout = axis_.suits_any_layout()};
  }

  void reshape(const Blobs& bottom, const Blobs& top) override {
    axis_ = QuaternionAxis::of(*bottom[0],
                               params().message("quaternion_normalize_param").integer("axis"));
    top[0]->reshape_like(*bottom[0]);
  }

  void forward(Recorder& recorder, const Ports& ports) const override {
    const Tensor<float> to = ports.top[0].write_data(axis_.geometry).tensor;
    map_pixels(recorder, axis_.items, axis_.geometry, to,
               UnitQuaternions{ports.bottom[0].read_data(axis_.geometry), to});
  }

  void backward(Recorder& recorder, const Ports& ports) const override {
    const Port& bottom = ports.bottom[0];
    if (!bottom.wants_gradient) return;
    const Tensor<float> to = bottom.write_diff(axis_.geometry).tensor;
    map_pixels(recorder, axis_.items, axis_.geometry, to,
               UnitQuaternionsGradient{bottom.read_data(axis_.geometry),
                                       ports.top[0].read_diff(axis_.geometry), to});
  }

 private:
  QuaternionAxis axis_;
};

REGISTER_LAYER_CLASS(QuaternionNormalize);

}  // namespace caffe

#endif
