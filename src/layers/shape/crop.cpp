#include "caffe/layer.hpp"

namespace caffe {

inline constexpr int kMostCropAxes = 8;

// Copies the rows of a box into a blob of its own, or back.
struct CopyBox {
  CAFFE_KERNEL;
  Array<Index, kMostCropAxes> sizes, strides;  // of the box and in the whole, last axis first
  bool into_whole;
  const float* from;
  float* to;

  CAFFE_INLINE void operator()(Index, Index row, Index i) const {
    Index in_whole = i, rest = row;
    CAFFE_UNROLL
    for (int a = 1; a < kMostCropAxes; ++a) {
      in_whole += modulo(rest, sizes[a]) * strides[a];
      rest = quotient(rest, sizes[a]);
    }
    const Index in_box = row * sizes[0] + i;
    to[into_whole ? in_whole : in_box] = from[into_whole ? in_box : in_whole];
  }
};

#ifndef CAFFE_DEVICE_CODE

// Cuts the first bottom to the size of the second.
class CropLayer : public Layer {
 public:
  LayerTraits traits() const override { return {.bottoms = {2, 2}, .differentiable_bottoms = 1}; }

  void reshape(const Blobs& bottom, const Blobs& top) override {
    const Params& own = params().message("crop_param");
    const Shape &whole = bottom[0]->shape(), &like = bottom[1]->shape(),
                offsets = own.integers("offset");
    const int axis = whole.axis(own.integer("axis"));
    require(like.axes() == whole.axes() && whole.axes() <= kMostCropAxes, "the bottoms, of shapes ",
            whole, " and ", like, ", must have the same number of axes, at most 8");
    require(offsets.axes() <= 1 || offsets.axes() == whole.axes() - axis, "there are ",
            offsets.size(), " offsets for ", whole.axes() - axis, " axes");
    const Shape box = whole.slice(0, axis).followed_by(like.slice(axis));
    start_ = 0;
    for (int a = axis; a < whole.axes(); ++a) {
      const Index offset = offsets.empty() ? 0 : offsets[offsets.axes() == 1 ? 0 : a - axis];
      require(offset + box[a] <= whole[a], "a crop of ", box[a], " at offset ", offset,
              " does not fit axis ", a, " of ", whole);
      start_ += offset * whole.count(a + 1);
    }
    for (int i = 0; i < kMostCropAxes; ++i) {
      const int a = whole.axes() - 1 - i;
      sizes_[i] = a < 0 ? 1 : max(box[a], 1);
      strides_[i] = a < 0 ? 0 : whole.count(a + 1);
    }
    extent_ = {1, box.count(0, box.axes() - 1), box.back()};
    top[0]->reshape(box);
  }

  void forward(Recorder& recorder, const Ports& ports) const override {
    recorder.map(extent_, CopyBox{sizes_, strides_, false, ports.bottom[0].data + start_,
                                  ports.top[0].data});
  }

  void backward(Recorder& recorder, const Ports& ports) const override {
    const Port& whole = ports.bottom[0];
    if (!whole.wants_gradient) return;
    recorder.fill(whole.count(), whole.diff, 0);
    recorder.map(extent_, CopyBox{sizes_, strides_, true, ports.top[0].diff, whole.diff + start_});
  }

 private:
  Array<Index, kMostCropAxes> sizes_{}, strides_{};
  Index start_ = 0;
  Extent extent_{};
};

REGISTER_LAYER_CLASS(Crop);

#endif

}  // namespace caffe
