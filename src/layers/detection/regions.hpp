// Cuts regions of interest into bins. A region is a row: an image's index, x1, y1, x2 and y2.
#pragma once

#include "caffe/layer.hpp"

namespace caffe {

// An edge decides which pixels count, so it must round alike on every device. Unlike a * b, this
// cannot be fused into a sum.
CAFFE_INLINE float rounded_product(float a, float b) { return fmaf(a, b, 0); }

struct BinEdges {
  float first, end;
};

struct RegionBin {
  int item, top, bottom, left, right;  // half-open, and within the map

  CAFFE_INLINE bool is_empty() const { return bottom <= top || right <= left; }

  template <class Visit>
  CAFFE_INLINE void each_pixel(Index width, Visit visit) const {
    for (Index y = top; y < bottom; ++y) {
      for (Index x = left; x < right; ++x) visit(y * width + x);
    }
  }
};

// A Rule has edges(low, high, scale, bins, i) for bin i on one axis of a region.
template <class Rule>
struct CutRegions {
  CAFFE_KERNEL;
  Rule rule;
  Sites map;
  int rows, columns;
  float scale;
  const float* regions;
  FaultReporter fault;
  RegionBin* bins;

  CAFFE_INLINE void operator()(Index r, Index i, Index j) const {
    const float* const region = regions + 5 * r;
    const BinEdges y = rule.edges(region[2], region[4], scale, float(rows), float(i));
    const BinEdges x = rule.edges(region[1], region[3], scale, float(columns), float(j));
    RegionBin& bin = bins[(r * rows + i) * columns + j];
    if (region[0] >= 0 && region[0] < float(map.items) && region[0] == floorf(region[0])) {
      bin = {int(region[0]), within(y.first, map.height), within(y.end, map.height),
             within(x.first, map.width), within(x.end, map.width)};
    } else {
      bin = {};
      fault.report(region[0]);
    }
  }

  static CAFFE_INLINE int within(float edge, Index size) {
    return edge > 0 ? int(min(edge, float(size))) : 0;
  }
};

#ifndef CAFFE_DEVICE_CODE

// Its bottoms are a feature map and the regions. The last two axes of its top are the bins.
template <class Rule>
class RegionPoolingLayer : public Layer {
 public:
  LayerTraits traits() const override { return {.bottoms = {2, 2}, .differentiable_bottoms = 1}; }
  OperatorTraits operator_traits() const override { return {.any_layout = true}; }

  void reshape(const Blobs& bottom, const Blobs& top) override {
    const Shape &map = bottom[0]->shape(), &regions = bottom[1]->shape();
    require_images(map);
    require(max(map[2], map[3]) <= 1 << 24 && map.count(2) < Index(1) << 31, "a map of shape ", map,
            " is too large");
    require(regions.axes() >= 2 && regions.count(1) == 5,
            "the regions must have shape (count, 5), not ", regions);
    require(scale() > 0, "spatial_scale is missing or not positive");
    top[0]->reshape(Shape{regions[0]}.followed_by(pooled_shape(map[1])));
  }

 protected:
  // For each region, row and column.
  const RegionBin* cut(Recorder& recorder, const Ports& ports) const {
    const Port& map = ports.bottom[0];
    const Shape& top = ports.top[0].shape;
    RegionBin* const bins = recorder.scratch<RegionBin>(top[0] * top.count(2));
    const FaultReporter fault = recorder.check([](float index) {
      return text("a region is for image ", index, ", which the batch does not have");
    });
    recorder.map(
        Extent{top[0], top[2], top[3]},
        CutRegions<Rule>{
            {}, map.sites(), int(top[2]), int(top[3]), scale(), ports.bottom[1].data, fault, bins},
        1, 64);
    return bins;
  }

  static constexpr Index kUsualBinPixels = 8;

 private:
  virtual const Params& own() const = 0;
  virtual Shape pooled_shape(Index channels) const = 0;
  float scale() const { return own().real("spatial_scale"); }
};

#endif

}  // namespace caffe
