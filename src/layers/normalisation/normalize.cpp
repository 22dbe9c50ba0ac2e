#include "layers/channel_parameter.hpp"

namespace caffe {

// For each pixel, the sum over its channels of a b, times the scale if there is one.
struct DotChannels {
  CAFFE_KERNEL;
  Index pixels;
  Input a, b, scale;
  float* to;

  template <class Team>
  CAFFE_INLINE void operator()(Index, Index item, Index pixel, Team team) const {
    Quad totals{};
    for (Index c = 4 * team.rank; c < a.channels; c += 4 * team.size) {
      const Quad product = a.load<4>(item, pixel, c) * b.load<4>(item, pixel, c);
      totals = totals + (scale.channels ? product * scale.load<4>(0, 0, c) : product);
    }
    const float total =
        team.sum((totals.lanes[0] + totals.lanes[1]) + (totals.lanes[2] + totals.lanes[3]));
    if (team.rank == 0) to[item * pixels + pixel] = total;
  }
};

struct StoreInverseNorm {
  CAFFE_KERNEL;
  float eps;
  float* to;
  CAFFE_INLINE void operator()(Index i, float squares) const { to[i] = 1 / sqrtf(squares + eps); }
};

// One value for each vector that is normalised: a pixel, or a whole item.
struct VectorValues {
  const float* values;
  Index item_stride, pixel_stride;

  CAFFE_INLINE float operator()(Index item, Index pixel) const {
    return values[item * item_stride + pixel * pixel_stride];
  }
};

struct DivideByNorm {
  CAFFE_KERNEL;
  Input from, scale;
  VectorValues inverse_norms;
  Epilogue to;

  template <int L>
  CAFFE_INLINE void at(Index item, Index pixel, Index c) const {
    to.store(item, pixel, c,
             from.load<L>(item, pixel, c) * inverse_norms(item, pixel) * scale.load<L>(0, 0, c));
  }
};

struct NormScaleGradient {
  CAFFE_KERNEL;
  Elements products;
  VectorValues inverse_norms;

  template <int L>
  CAFFE_INLINE Pack<L> at(Index, Index item, Index pixel, Index c) const {
    return products.at<L>(0, item, pixel, c) * inverse_norms(item, pixel);
  }
};

struct DivideByNormGradient {
  CAFFE_KERNEL;
  Input input, gradient, scale;
  VectorValues inverse_norms, dots;
  Epilogue to;

  template <int L>
  CAFFE_INLINE void at(Index item, Index pixel, Index c) const {
    const float inverse = inverse_norms(item, pixel);
    const Pack<L> along = input.load<L>(item, pixel, c) * (dots(item, pixel) * inverse * inverse);
    to.store(item, pixel, c,
             (gradient.load<L>(item, pixel, c) * scale.load<L>(0, 0, c) - along) * inverse);
  }
};

}  // namespace caffe

#ifndef CAFFE_DEVICE_CODE

#include "caffe/filler.hpp"

namespace caffe {

// SSD's layer: divides each pixel, or each item, by its L2 norm, and then applies a learned scale.
class NormalizeLayer : public Layer {
 public:
  TypeTraits type_traits() const override { return kElementwise; }
  LayerTraits traits() const override { return {.in_place = true}; }
  OperatorTraits operator_traits() const override {
    return {.any_layout = true, .absorbs_rectifiers = true, .workspace = vectors_};
  }

  void setup(const Blobs& bottom, const Blobs&) override {
    const Shape shape = is_shared() ? Shape{} : Shape{bottom[0]->shape().size_or_one(1)};
    fill_or(add_blob(shape), own(), "scale_filler", 1, draw_random());
  }

  void reshape(const Blobs& bottom, const Blobs& top) override {
    const Shape& shape = bottom[0]->shape();
    require(shape.axes() >= 2, "the bottom must have items and channels, not shape ", shape);
    if (!is_shared()) require_channels(*bottom[0], blobs()[0]->count());
    pixels_ = shape.count(2);
    vectors_ = shape[0] * (spans_item() ? 1 : pixels_);
    top[0]->reshape_like(*bottom[0]);
  }

  void forward(Recorder& recorder, const Ports& ports) const override {
    const Port& bottom = ports.bottom[0];
    const Input x = bottom.read_data();
    const Epilogue to = ports.top[0].write_data();
    dot(recorder, bottom, x, {}, StoreInverseNorm{own().real("eps"), ports.workspace});
    map_pixels(recorder, bottom.shape[0], bottom.geometry(), to.tensor,
               DivideByNorm{x, values_by_channel(ports.param[0], x.channels),
                            by_vector(ports.workspace), to});
  }

  void backward(Recorder& recorder, const Ports& ports) const override {
    const Port &bottom = ports.bottom[0], &top = ports.top[0];
    const Input x = bottom.read_data(), gradient = top.read_diff();
    const VectorValues inverse_norms = by_vector(ports.workspace);
    add_channel_gradient(recorder, ports.param[0], top,
                         NormScaleGradient{{gradient, x}, inverse_norms});
    if (!bottom.wants_gradient) return;
    const Input scale = values_by_channel(ports.param[0], x.channels);
    float* const dots = recorder.scratch(vectors_);
    dot(recorder, bottom, gradient, scale, StoreScaled{dots});
    const Epilogue to = bottom.write_diff();
    map_pixels(recorder, bottom.shape[0], bottom.geometry(), to.tensor,
               DivideByNormGradient{x, gradient, scale, inverse_norms, by_vector(dots), to});
  }

 private:
  const Params& own() const { return params().message("norm_param"); }
  bool is_shared() const { return own().flag("channel_shared"); }
  bool spans_item() const { return own().flag("across_spatial"); }

  VectorValues by_vector(const float* values) const {
    return spans_item() ? VectorValues{values, 1, 0} : VectorValues{values, pixels_, 1};
  }

  // Calls finish(vector, total) with the dot product of each vector of the bottom and of `other`.
  template <class Finish>
  void dot(Recorder& recorder, const Port& bottom, Input other, Input scale, Finish finish) const {
    const Index items = bottom.shape[0], length = spans_item() ? pixels_ : 1;
    float* const parts = recorder.scratch(items * pixels_);
    recorder.map(Extent{1, items, pixels_},
                 DotChannels{pixels_, bottom.read_data(), other, scale, parts},
                 ceil_div(other.channels, 4), other.channels);
    recorder.map(vectors_, SumChunks<Load, Finish>{items * pixels_, length, {parts}, finish},
                 length, 8);
  }

  Index pixels_ = 0, vectors_ = 0;
};

REGISTER_LAYER_CLASS(Normalize);

}  // namespace caffe

#endif
