#include "caffe/channelwise.hpp"

namespace caffe {

struct ShuffleChannels {
  CAFFE_KERNEL;
  const int* sources;  // for each channel, padded to whole quads
  Input from;
  Epilogue to;

  template <int L>
  CAFFE_INLINE void at(Index item, Index pixel, Index c) const {
    Pack<L> values{};
    CAFFE_UNROLL
    for (int i = 0; i < L; ++i)
      values.lanes[i] = from.data[from.offset(item, pixel, sources[c + i])];
    to.store(item, pixel, c, values);
  }
};

#ifndef CAFFE_DEVICE_CODE

// Transposes the channels, seen as a matrix with a row for each group.
class ShuffleChannelLayer : public Layer {
 public:
  TypeTraits type_traits() const override { return {.keeps_positions = true}; }
  OperatorTraits operator_traits() const override {
    return {.any_layout = true, .absorbs_rectifiers = true, .by_item = true};
  }

  void reshape(const Blobs& bottom, const Blobs& top) override {
    const Shape& shape = bottom[0]->shape();
    groups_ = params().message("shuffle_channel_param").integer("group");
    require(groups_ > 0 && shape.axes() >= 2 && shape[1] % groups_ == 0, "group ", groups_,
            " must divide the channels of the bottom, of shape ", shape);
    top[0]->reshape(shape);
  }

  void forward(Recorder& recorder, const Ports& ports) const override {
    const Port& bottom = ports.bottom[0];
    shuffle(recorder, bottom, groups_, bottom.read_data(), ports.top[0].write_data());
  }

  void backward(Recorder& recorder, const Ports& ports) const override {
    const Port& bottom = ports.bottom[0];
    if (!bottom.wants_gradient) return;
    shuffle(recorder, bottom, bottom.shape[1] / groups_, ports.top[0].read_diff(),
            bottom.write_diff());
  }

 private:
  static void shuffle(Recorder& recorder, const Port& port, Index groups, Input from, Epilogue to) {
    std::vector<int> sources(round_up(from.channels, 4));
    for (Index c = 0; c < from.channels; ++c)
      sources[c] = int(c % groups * (from.channels / groups) + c / groups);
    map_pixels(recorder, port.shape[0], port.geometry(), to.tensor,
               ShuffleChannels{recorder.constant(sources), from, to});
  }

  Index groups_ = 1;
};

REGISTER_LAYER_CLASS(ShuffleChannel);

#endif

}  // namespace caffe
