#include "layers/detection/regions.hpp"

namespace caffe {

// A region is rounded to the map's pixels first.
struct WholePixelBins {
  CAFFE_KERNEL;
  CAFFE_INLINE BinEdges edges(float low, float high, float scale, float bins, float i) const {
    const float first = roundf(low * scale),
                size = max(roundf(high * scale) - first + 1, 1.f) / bins;
    return {first + floorf(i * size), first + ceilf((i + 1) * size)};
  }
};

struct BinMaxima {
  CAFFE_KERNEL;
  Index width;
  int rows, columns;
  const RegionBin* bins;
  Input from;
  Tensor<float> to;

  template <int L>
  CAFFE_INLINE void at(Index region, Index i, Index j, Index c) const {
    const RegionBin bin = bins[(region * rows + i) * columns + j];
    Pack<L> best{};
    if (!bin.is_empty()) best = from.load<L>(bin.item, bin.top * width + bin.left, c);
    bin.each_pixel(width, [&](Index pixel) CAFFE_INLINE_LAMBDA {
      best = maximum(best, from.load<L>(bin.item, pixel, c));
    });
    to.store(region, i * columns + j, c, best);
  }
};

// The first pixel with each bin's maximum, or -1 for an empty bin.
struct LocateBinMaxima {
  CAFFE_KERNEL;
  Index width;
  const RegionBin* bins;
  Input from;
  int* winners;

  CAFFE_INLINE void operator()(Index, Index b, Index c) const {
    const RegionBin bin = bins[b];
    int winner = -1;
    float best = 0;
    bin.each_pixel(width, [&](Index pixel) {
      const float value = from.data[from.offset(bin.item, pixel, c)];
      if (winner < 0 || value > best) best = value, winner = int(pixel);
    });
    winners[b * from.channels + c] = winner;
  }
};

// Each call goes through all the bins for one channel, so that they add up in a fixed order.
struct AddToBinMaxima {
  CAFFE_KERNEL;
  Index regions, region_bins;
  const RegionBin* bins;
  const int* winners;
  Input from;
  Tensor<float> to;

  CAFFE_INLINE void operator()(Index c) const {
    for (Index region = 0, b = 0; region < regions; ++region) {
      for (Index i = 0; i < region_bins; ++i, ++b) {
        const int pixel = winners[b * to.channels + c];
        if (pixel >= 0)
          to.data[to.offset(bins[b].item, pixel, c)] += from.data[from.offset(region, i, c)];
      }
    }
  }
};

#ifndef CAFFE_DEVICE_CODE

// Fast R-CNN's layer: the maximum of each channel in each bin of each region.
class ROIPoolingLayer : public RegionPoolingLayer<WholePixelBins> {
 public:
  TypeTraits type_traits() const override { return {.keeps_channel_order = true}; }

  void forward(Recorder& recorder, const Ports& ports) const override {
    const Port &map = ports.bottom[0], &top = ports.top[0];
    const Tensor<float> to = top.write_data().tensor;
    recorder.map_channels(top.sites(), to,
                          BinMaxima{map.shape[3], int(top.shape[2]), int(top.shape[3]),
                                    cut(recorder, ports), map.read_data(), to},
                          kUsualBinPixels);
  }

  void backward(Recorder& recorder, const Ports& ports) const override {
    const Port &map = ports.bottom[0], &top = ports.top[0];
    if (!map.wants_gradient) return;
    const auto [channels, region_bins] = top.geometry();
    const Index regions = top.shape[0];
    const RegionBin* const bins = cut(recorder, ports);
    int* const winners = recorder.scratch<int>(top.count());
    recorder.map(Extent{1, regions * region_bins, channels},
                 LocateBinMaxima{map.shape[3], bins, map.read_data(), winners}, 1, kUsualBinPixels);
    recorder.fill(map.count(), map.diff, 0);
    if (regions == 0) return;
    recorder.map(channels,
                 AddToBinMaxima{regions, region_bins, bins, winners, top.read_diff(),
                                map.write_diff().tensor},
                 1, 4 * regions * region_bins);
  }

 private:
  const Params& own() const override { return params().message("roi_pooling_param"); }

  Shape pooled_shape(Index channels) const override {
    const Index rows = own().integer("pooled_h"), columns = own().integer("pooled_w");
    require(min(rows, columns) > 0, "pooled_h or pooled_w is missing or zero");
    require(max(rows, columns) <= 1 << 24, "pooled_h or pooled_w is over the limit of 2^24");
    return {channels, rows, columns};
  }
};

REGISTER_LAYER_CLASS(ROIPooling);

#endif

}  // namespace caffe
