#include "caffe/layer.hpp"

namespace caffe {

// Copies a box of pixels between images of any layout.
struct CopyPixels {
  CAFFE_KERNEL;
  Input from;
  Tensor<float> to;
  Index from_width, to_width;

  template <int L>
  CAFFE_INLINE void at(Index item, Index y, Index x, Index c) const {
    to.store(item, y * to_width + x, c, from.load<L>(item, y * from_width + x, c));
  }
};

#ifndef CAFFE_DEVICE_CODE

// Slice and Concat move the same runs of floats between a whole and its pieces.
class PiecewiseLayer : public Layer {
 public:
  OperatorTraits operator_traits() const override {
    return {.any_layout = cuts_images_, .same_layout = axis_ <= 1, .by_item = axis_ > 0};
  }

 protected:
  enum Direction { kToPieces, kToWhole };

  void choose_axis(const Params& own, const char* old_field, const Shape& shape) {
    require(!own.has("axis") || !own.has(old_field), "give axis or ", old_field, ", not both");
    axis_ = shape.axis(own.integer(own.has(old_field) ? old_field : "axis"));
    cuts_images_ = shape.axes() == 4 && axis_ > 1;
  }

  // The meaning of channels after moving to or from position `offset` on the axis.
  Meaning moved(Meaning meaning, Index offset, Index size) const {
    const bool aligned = axis_ != 1 || (offset % 4 == 0 && size % 4 == 0);
    if (meaning.quaternions && !aligned && meaning.split_by.empty()) meaning.split_by = name();
    meaning.unflattened = {};
    return meaning;
  }

  void move(Recorder& recorder, const Port& whole, const std::vector<Port>& pieces,
            float* Port::* side, Direction direction, bool only_wanted = false) const {
    if (cuts_images_) return move_pixels(recorder, whole, pieces, side, direction, only_wanted);
    const Index pixels = whole.data_channels_last && axis_ == 1 ? whole.shape.count(2) : 1;
    const auto length_of = [&](const Port& port) { return port.shape.count(axis_) / pixels; };
    const auto stride_of = [&](const Port& port) {
      return port.data_stride ? port.data_stride : length_of(port);
    };
    float* place = whole.*side;
    for (const Port& piece : pieces) {
      if ((!only_wanted || piece.wants_gradient) && piece.*side != place) {
        recorder.copy_rows(whole.shape.count(0, axis_) * pixels, length_of(piece),
                           direction == kToPieces
                               ? CopyRows{place, stride_of(whole), piece.*side, stride_of(piece)}
                               : CopyRows{piece.*side, stride_of(piece), place, stride_of(whole)});
      }
      place += length_of(piece);
    }
  }

  int axis_ = 1;

 private:
  void move_pixels(Recorder& recorder, const Port& whole, const std::vector<Port>& pieces,
                   float* Port::* side, Direction direction, bool only_wanted) const {
    const auto view = [&](const Port& port) {
      return (side == &Port::data ? port.write_data() : port.write_diff()).tensor;
    };
    Tensor<float> place = view(whole);
    for (const Port& piece : pieces) {
      const CopyPixels copy =
          direction == kToPieces
              ? CopyPixels{place.readonly(), view(piece), whole.shape[3], piece.shape[3]}
              : CopyPixels{view(piece).readonly(), place, piece.shape[3], whole.shape[3]};
      if (!only_wanted || piece.wants_gradient) recorder.map_channels(piece.sites(), copy.to, copy);
      place.data += piece.shape[axis_] * whole.shape.count(axis_ + 1) * place.pixel_stride;
    }
  }

  bool cuts_images_ = false;
};

class SliceLayer : public PiecewiseLayer {
 public:
  LayerTraits traits() const override { return {.tops = {1, Arity::kAny}}; }

  void reshape(const Blobs& bottom, const Blobs& top) override {
    const Params& slice = params().message("slice_param");
    Shape shape = bottom[0]->shape();
    choose_axis(slice, "slice_dim", shape);
    const Index size = shape[axis_], count = std::ssize(top);
    Shape ends = slice.integers("slice_point");
    if (ends.empty()) {
      require(size % count == 0, "an axis of size ", size, " does not divide into ", count,
              " tops");
      for (Index i = 1; i < count; ++i) ends.push_back(size / count * i);
    }
    require(ends.axes() == count - 1, count, " tops need ", count - 1, " slice points, not ",
            ends.size());
    ends.push_back(size);
    for (Index i = 0, start = 0; i < count; start = ends[i++]) {
      require(ends[i] > start, "slice points must rise and stay below the axis's size, ", size);
      shape[axis_] = ends[i] - start;
      top[i]->reshape(shape, moved(bottom[0]->meaning(), start, shape[axis_]));
    }
  }

  void forward(Recorder& recorder, const Ports& ports) const override {
    move(recorder, ports.bottom[0], ports.top, &Port::data, kToPieces);
  }

  void backward(Recorder& recorder, const Ports& ports) const override {
    if (ports.bottom[0].wants_gradient)
      move(recorder, ports.bottom[0], ports.top, &Port::diff, kToWhole);
  }
};

class ConcatLayer : public PiecewiseLayer {
 public:
  LayerTraits traits() const override { return {.bottoms = {1, Arity::kAny}}; }
  OperatorTraits operator_traits() const override {
    OperatorTraits traits = PiecewiseLayer::operator_traits();
    traits.joins_channels = axis_ == 1;
    return traits;
  }

  void reshape(const Blobs& bottom, const Blobs& top) override {
    Shape shape = bottom[0]->shape();
    choose_axis(params().message("concat_param"), "concat_dim", shape);
    Meaning meaning = moved(bottom[0]->meaning(), 0, 0);
    shape[axis_] = 0;
    for (const BlobPtr& blob : bottom) {
      const Shape& piece = blob->shape();
      require(piece.axes() == shape.axes() && piece.slice(0, axis_) == shape.slice(0, axis_) &&
                  piece.slice(axis_ + 1) == shape.slice(axis_ + 1),
              "bottoms of shapes ", bottom[0]->shape(), " and ", piece, " differ outside axis ",
              axis_);
      const Meaning own = moved(blob->meaning(), shape[axis_], piece[axis_]);
      meaning.quaternions |= own.quaternions;
      if (meaning.split_by.empty()) meaning.split_by = own.split_by;
      shape[axis_] += piece[axis_];
    }
    top[0]->reshape(shape, meaning);
  }

  void forward(Recorder& recorder, const Ports& ports) const override {
    move(recorder, ports.top[0], ports.bottom, &Port::data, kToWhole);
  }

  void backward(Recorder& recorder, const Ports& ports) const override {
    move(recorder, ports.top[0], ports.bottom, &Port::diff, kToPieces, true);
  }
};

REGISTER_LAYER_CLASS(Slice);
REGISTER_LAYER_CLASS(Concat);

#endif

}  // namespace caffe
