#include "layers/detection/regions.hpp"

namespace caffe {

// A region is rounded to the image's pixels, and only its bins to the map's.
struct FractionalBins {
  CAFFE_KERNEL;
  CAFFE_INLINE BinEdges edges(float low, float high, float scale, float bins, float i) const {
    const float first = rounded_product(roundf(low), scale);
    const float size = max(rounded_product(roundf(high) + 1, scale) - first, 0.1f) / bins;
    return {floorf(first + rounded_product(i, size)), ceilf(first + rounded_product(i + 1, size))};
  }
};

// Bin b of each region's output channel o is pooled from the map's channel o * region_bins + b.
struct PositionBins {
  Index width, region_bins;
  const RegionBin* bins;

  CAFFE_INLINE RegionBin at(Index region, Index b) const { return bins[region * region_bins + b]; }
  CAFFE_INLINE Index channel(Index output, Index b) const { return output * region_bins + b; }
  static CAFFE_INLINE float area(RegionBin bin) {
    return bin.is_empty() ? 1 : float((bin.bottom - bin.top) * (bin.right - bin.left));
  }
};

struct BinMeans {
  CAFFE_KERNEL;
  PositionBins bins;
  Input from;
  Tensor<float> to;

  CAFFE_INLINE void operator()(Index output, Index b, Index region) const {
    const RegionBin bin = bins.at(region, b);
    float total = 0;
    bin.each_pixel(bins.width, [&](Index pixel) {
      total += from.data[from.offset(bin.item, pixel, bins.channel(output, b))];
    });
    to.data[to.offset(region, b, output)] = total / bins.area(bin);
  }
};

// Each call goes through all the regions for one channel, so that they add up in a fixed order.
struct SpreadOverBins {
  CAFFE_KERNEL;
  Index regions;
  PositionBins bins;
  Input from;
  Tensor<float> to;

  CAFFE_INLINE void operator()(Index, Index output, Index b) const {
    for (Index region = 0; region < regions; ++region) {
      const RegionBin bin = bins.at(region, b);
      const float share = from.data[from.offset(region, b, output)] / bins.area(bin);
      bin.each_pixel(bins.width, [&](Index pixel) {
        to.data[to.offset(bin.item, pixel, bins.channel(output, b))] += share;
      });
    }
  }
};

#ifndef CAFFE_DEVICE_CODE

// R-FCN's position-sensitive pooling: each bin is the mean of channels of its own.
class PSROIPoolingLayer : public RegionPoolingLayer<FractionalBins> {
 public:
  void forward(Recorder& recorder, const Ports& ports) const override {
    const Port& top = ports.top[0];
    recorder.map(
        Extent{top.shape[1], top.shape.count(2), top.shape[0]},
        BinMeans{bins(recorder, ports), ports.bottom[0].read_data(), top.write_data().tensor}, 1,
        4 * kUsualBinPixels);
  }

  void backward(Recorder& recorder, const Ports& ports) const override {
    const Port &map = ports.bottom[0], &top = ports.top[0];
    if (!map.wants_gradient) return;
    const Index regions = top.shape[0];
    recorder.fill(map.count(), map.diff, 0);
    if (regions == 0) return;
    recorder.map(
        Extent{1, top.shape[1], top.shape.count(2)},
        SpreadOverBins{regions, bins(recorder, ports), top.read_diff(), map.write_diff().tensor}, 1,
        4 * kUsualBinPixels * regions);
  }

 private:
  const Params& own() const override { return params().message("psroi_pooling_param"); }

  Shape pooled_shape(Index channels) const override {
    const Index outputs = own().integer("output_dim"), size = own().integer("group_size");
    require(outputs > 0 && size > 0, "output_dim or group_size is missing or not positive");
    require(channels % outputs == 0 && channels / outputs == size * size, "the map has ", channels,
            " channels, and not output_dim ", outputs, " times the square of group_size ", size);
    return {outputs, size, size};
  }

  PositionBins bins(Recorder& recorder, const Ports& ports) const {
    return {ports.bottom[0].shape[3], ports.top[0].shape.count(2), cut(recorder, ports)};
  }
};

REGISTER_LAYER_CLASS(PSROIPooling);

#endif

}  // namespace caffe
