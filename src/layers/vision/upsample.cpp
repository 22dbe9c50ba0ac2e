#include "caffe/layer.hpp"

namespace caffe {

// The square of the top that one pixel of the bottom fills.
struct PixelBlocks {
  Index width;  // of the bottom
  int scale;

  CAFFE_INLINE Index pixel(Index y, Index x, int row, int column) const {
    return ((y * scale + row) * width + x) * scale + column;
  }
};

struct RepeatPixels {
  CAFFE_KERNEL;
  PixelBlocks blocks;
  Input from;
  Epilogue to;

  template <int L>
  CAFFE_INLINE void at(Index item, Index y, Index x, Index c) const {
    const Pack<L> value = from.load<L>(item, y * blocks.width + x, c);
    for (int row = 0; row < blocks.scale; ++row) {
      for (int column = 0; column < blocks.scale; ++column)
        to.store(item, blocks.pixel(y, x, row, column), c, value);
    }
  }
};

struct SumPixelBlocks {
  CAFFE_KERNEL;
  PixelBlocks blocks;
  Input from;
  Epilogue to;

  template <int L>
  CAFFE_INLINE void at(Index item, Index y, Index x, Index c) const {
    Pack<L> total{};
    for (int row = 0; row < blocks.scale; ++row) {
      for (int column = 0; column < blocks.scale; ++column)
        total = total + from.load<L>(item, blocks.pixel(y, x, row, column), c);
    }
    to.store(item, y * blocks.width + x, c, total);
  }
};

// The second top of a Pooling.
struct PoolingMask {
  Input indices;
  Index targets;  // pixels in a plane of the top

  CAFFE_INLINE float value(Index item, Index pixel, Index c) const {
    return indices.data[indices.offset(item, pixel, c)];
  }
  // -1 if it lies outside.
  CAFFE_INLINE Index target(Index item, Index pixel, Index c) const {
    const float index = value(item, pixel, c);
    return index >= 0 && index < float(targets) ? Index(index) : -1;
  }
};

// One call takes all the pixels of some channels in order, so the last write wins.
struct Unpool {
  CAFFE_KERNEL;
  Index pixels;
  int channels_in_call;
  PoolingMask mask;
  FaultReporter fault;
  Input from;
  Tensor<float> to;

  CAFFE_INLINE void operator()(Index, Index item, Index call) const {
    const Index first = call * channels_in_call, end = min(first + channels_in_call, to.channels);
    for (Index pixel = 0; pixel < pixels; ++pixel) {
      for (Index c = first; c < end; ++c) {
        if (const Index target = mask.target(item, pixel, c); target >= 0) {
          to.data[to.offset(item, target, c)] = from.data[from.offset(item, pixel, c)];
        } else {
          fault.report(mask.value(item, pixel, c));
        }
      }
    }
  }
};

struct UnpoolGradient {
  CAFFE_KERNEL;
  PoolingMask mask;
  Input from;
  Tensor<float> to;

  CAFFE_INLINE void operator()(Index item, Index pixel, Index c) const {
    const Index target = mask.target(item, pixel, c);
    to.data[to.offset(item, pixel, c)] = target < 0 ? 0 : from.data[from.offset(item, target, c)];
  }
};

#ifndef CAFFE_DEVICE_CODE

// With one bottom it repeats pixels, as in YOLO. With two it is SegNet's unpooling.
class UpsampleLayer : public Layer {
 public:
  TypeTraits type_traits() const override { return {.keeps_channel_order = true}; }
  LayerTraits traits() const override { return {.bottoms = {1, 2}, .differentiable_bottoms = 1}; }
  OperatorTraits operator_traits() const override {
    return {.any_layout = true, .absorbs_rectifiers = !unpools()};
  }

  void setup(const Blobs&, const Blobs&) override {
    for (const std::string stem : {"scale", "upsample", "pad_out"}) {
      const bool height = own().has(stem + "_h"), width = own().has(stem + "_w");
      require(unpools() || !(height || width), stem, "_h and ", stem,
              "_w are for unpooling, which takes the mask of a Pooling as a second bottom");
      require(height == width || stem == "pad_out", "give both ", stem, "_h and ", stem, "_w");
    }
  }

  void reshape(const Blobs& bottom, const Blobs& top) override {
    const Shape& shape = bottom[0]->shape();
    require_images(shape);
    require(bottom.back()->shape() == shape, "the mask, of shape ", bottom.back()->shape(),
            ", must have the first bottom's shape, ", shape);
    Meaning meaning = bottom[0]->meaning();
    meaning.unflattened = {};
    top[0]->reshape({shape[0], shape[1], enlarged(shape[2], "_h"), enlarged(shape[3], "_w")},
                    meaning);
  }

  void forward(Recorder& recorder, const Ports& ports) const override {
    const Port &bottom = ports.bottom[0], &top = ports.top[0];
    const Epilogue to = top.write_data();
    if (!unpools()) {
      return recorder.map_channels(bottom.sites(), to.tensor,
                                   RepeatPixels{blocks(bottom), bottom.read_data(), to}, area());
    }
    constexpr int kCacheLine = 16;
    const auto [channels, pixels] = bottom.geometry();
    const int together = top.data_channels_last && !recorder.backend()->is_gpu() ? kCacheLine : 1;
    const FaultReporter fault = recorder.check([](float index) {
      return text("the mask has index ", index,
                  ", which lies outside the top. Give the size before pooling as upsample_h and "
                  "upsample_w");
    });
    recorder.fill(top.count(), top.data, 0);
    recorder.map(Extent{1, bottom.shape[0], ceil_div(channels, together)},
                 Unpool{pixels, together, mask(ports), fault, bottom.read_data(), to.tensor}, 1,
                 4 * pixels * together);
  }

  void backward(Recorder& recorder, const Ports& ports) const override {
    const Port& bottom = ports.bottom[0];
    if (!bottom.wants_gradient) return;
    const Input from = ports.top[0].read_diff();
    const Epilogue to = bottom.write_diff();
    if (!unpools()) {
      return recorder.map_channels(bottom.sites(), to.tensor,
                                   SumPixelBlocks{blocks(bottom), from, to}, area());
    }
    recorder.map(Extent{bottom.shape[0], bottom.shape.count(2), bottom.shape[1]},
                 UnpoolGradient{mask(ports), from, to.tensor}, 1, 4);
  }

 private:
  const Params& own() const { return params().message("upsample_param"); }
  bool unpools() const { return params().size("bottom") == 2; }
  Index scale() const { return own().has("scale") ? own().integer("scale") : unpools() ? 2 : 1; }
  Index area() const { return scale() * scale(); }
  PixelBlocks blocks(const Port& bottom) const { return {bottom.shape[3], int(scale())}; }
  static PoolingMask mask(const Ports& ports) {
    return {ports.bottom[1].read_data(), ports.top[0].shape.count(2)};
  }

  Index enlarged(Index size, const std::string& axis) const {
    if (own().has("upsample" + axis)) {
      require(own().integer("upsample" + axis) > 0, "upsample", axis, " must be positive");
      return own().integer("upsample" + axis);
    }
    const Index factor = own().has("scale" + axis) ? own().integer("scale" + axis) : scale();
    const bool pads = own().flag("pad_out" + axis);
    require(factor > 0 && factor <= 1 << 24, "the scale must be 1 to 2^24, not ", factor);
    require(!pads || factor == 2, "pad_out", axis, " needs a scale of 2, not ", factor);
    return size * factor - pads;
  }
};

REGISTER_LAYER_CLASS(Upsample);

#endif

}  // namespace caffe
