#include "caffe/channelwise.hpp"

namespace caffe {

// Two quaternions at unit length. The second has the sign that puts it nearer to the first.
template <int L>
struct RotationPair {
  Pack<L> inverse, own, other;

  CAFFE_INLINE RotationPair(Pack<L> p, Pack<L> q)
      : inverse(inverse_norm(p)), own(p * inverse), other(q * inverse_norm(q)) {
    other = where_negative(dot(own, other), other * -1.f, other);
  }
};

// The angle 2 acos(p . q) is 4 atan(|p - q| / |p + q|), which stays precise where it is small. Each
// lane of a quad gets a quarter of it.
struct GeodesicAngles {
  CAFFE_KERNEL;
  Input a, b;

  template <int L>
  CAFFE_INLINE Pack<L> at(Index /*sum*/, Index item, Index pixel, Index c) const {
    const RotationPair<L> pair(a.load<L>(item, pixel, c), b.load<L>(item, pixel, c));
    const Pack<L> apart = squared_norm(pair.own - pair.other);
    const Pack<L> together = squared_norm(pair.own + pair.other) + 1e-30f;
    // Of half that arc, which is small enough for the series.
    const Pack<L> tangent =
        square_root(apart) / (square_root(together) + square_root(apart + together));
    const Pack<L> square = tangent * tangent;
    Pack<L> series{};
    CAFFE_UNROLL
    for (int n = 15; n > 0; n -= 2) series = Pack<L>::all(1 / float(n)) - square * series;
    return tangent * series * 2.f;
  }
};

// The angle has a kink at zero, where the gradient is taken as zero.
struct GeodesicGradient {
  CAFFE_KERNEL;
  static constexpr float kRounding = 1e-6f;
  Input own, other;
  const float* loss_weight;
  float scale;
  Tensor<float> to;

  template <int L>
  CAFFE_INLINE void at(Index item, Index pixel, Index c) const {
    const RotationPair<L> pair(own.load<L>(item, pixel, c), other.load<L>(item, pixel, c));
    const Pack<L> chord = pair.own - pair.other;
    const Pack<L> away = chord - pair.own * dot(chord, pair.own);
    const Pack<L> slope = away * inverse_norm(away) * pair.inverse * (2 * *loss_weight * scale);
    to.store(item, pixel, c,
             where_negative(squared_norm(away) - kRounding * kRounding, Pack<L>{}, slope));
  }
};

}  // namespace caffe

#ifndef CAFFE_DEVICE_CODE

#include "layers/loss/comparison.hpp"
#include "layers/quaternion/quaternion_axis.hpp"

namespace caffe {

// The angle of the rotation from each quaternion of one bottom to that of the other, in radians.
class GeodesicLossLayer : public ComparisonLossLayer {
 public:
  OperatorTraits operator_traits() const override {
    return {.any_layout = axis_.suits_any_layout()};
  }

  void reshape(const Blobs& bottom, const Blobs& top) override {
    require(bottom[0]->shape() == bottom[1]->shape(),
            "the bottoms have different shapes: ", bottom[0]->shape(), " and ", bottom[1]->shape());
    for (const BlobPtr& blob : bottom)
      axis_ = QuaternionAxis::of(*blob, params().message("geodesic_loss_param").integer("axis"));
    top[0]->reshape({});
  }

  void forward(Recorder& recorder, const Ports& ports) const override {
    const Index channels = axis_.geometry.channels;
    float* const totals = recorder.scratch(channels);
    sum_channels(recorder, axis_.items, axis_.geometry, 1,
                 GeodesicAngles{data(ports, 0), data(ports, 1)}, AddToGradient{{totals, true}});
    recorder.sum(channels, Load{totals}, StoreScaled{ports.top[0].data, factor(recorder, ports)});
  }

  void backward(Recorder& recorder, const Ports& ports) const override {
    for (int i = 0; i < 2; ++i) {
      if (!ports.bottom[i].wants_gradient) continue;
      const Tensor<float> to = ports.bottom[i].write_diff(axis_.geometry).tensor;
      map_pixels(recorder, axis_.items, axis_.geometry, to,
                 GeodesicGradient{data(ports, i), data(ports, 1 - i), ports.top[0].diff,
                                  factor(recorder, ports), to});
    }
  }

 private:
  Input data(const Ports& ports, int i) const { return ports.bottom[i].read_data(axis_.geometry); }
  float factor(Recorder& recorder, const Ports& ports) const {
    return scale(recorder, ports, ports.bottom[0].count() / 4, "FULL");
  }

  QuaternionAxis axis_;
};

REGISTER_LAYER_CLASS(GeodesicLoss);

}  // namespace caffe

#endif
