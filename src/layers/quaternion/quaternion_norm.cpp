#include "caffe/channelwise.hpp"

namespace caffe {

// A pack of the top's channels is four packs of the bottom's.
struct Magnitudes {
  CAFFE_KERNEL;
  Input from;
  Tensor<float> to;

  template <int L>
  CAFFE_INLINE void at(Index item, Index pixel, Index c) const {
    Array<Pack<L>, 4> squares{};
    CAFFE_UNROLL
    for (int part = 0; part < 4; ++part) {
      const Index channel = 4 * c + part * L;
      if (channel < from.channels) squares[part] = squared_norm(from.load<L>(item, pixel, channel));
    }
    to.store(item, pixel, c, square_root(first_of_each_quad(squares)));
  }
};

// The gradient at zero is taken as zero.
struct MagnitudesGradient {
  CAFFE_KERNEL;
  Input values, gradient;
  Tensor<float> to;

  template <int L>
  CAFFE_INLINE void at(Index item, Index pixel, Index c) const {
    const Pack<L> q = values.load<L>(item, pixel, c);
    const Pack<L> outer = spread_over_quads<L>(gradient.data + gradient.offset(item, pixel, c / 4),
                                               gradient.channel_stride);
    to.store(item, pixel, c, q * inverse_norm(q) * outer);
  }
};

#ifndef CAFFE_DEVICE_CODE

class QuaternionNormLayer : public Layer {
 public:
  TypeTraits type_traits() const override { return {.keeps_positions = true}; }
  OperatorTraits operator_traits() const override { return {.any_layout = true}; }

  void reshape(const Blobs& bottom, const Blobs& top) override {
    bottom[0]->require_quaternions();
    Shape shape = bottom[0]->shape();
    shape[1] /= 4;
    top[0]->reshape(shape);
  }

  void forward(Recorder& recorder, const Ports& ports) const override {
    const Port& top = ports.top[0];
    const Tensor<float> to = top.write_data().tensor;
    map_pixels(recorder, top.shape[0], top.geometry(), to,
               Magnitudes{ports.bottom[0].read_data(), to});
  }

  void backward(Recorder& recorder, const Ports& ports) const override {
    const Port& bottom = ports.bottom[0];
    if (!bottom.wants_gradient) return;
    const Tensor<float> to = bottom.write_diff().tensor;
    map_pixels(recorder, bottom.shape[0], bottom.geometry(), to,
               MagnitudesGradient{bottom.read_data(), ports.top[0].read_diff(), to});
  }
};

REGISTER_LAYER_CLASS(QuaternionNorm);

#endif

}  // namespace caffe
