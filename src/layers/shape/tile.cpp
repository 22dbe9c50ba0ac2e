#include "caffe/layer.hpp"

namespace caffe {

struct RepeatRows {
  CAFFE_KERNEL;
  Index tiles, length;
  const float* from;
  float* to;
  CAFFE_INLINE void operator()(Index row, Index tile, Index i) const {
    to[(row * tiles + tile) * length + i] = from[row * length + i];
  }
};

struct SumTiles {
  CAFFE_KERNEL;
  Index tiles, length;
  const float* from;
  float* to;

  CAFFE_INLINE void operator()(Index, Index row, Index i) const {
    float total = 0;
    for (Index tile = 0; tile < tiles; ++tile) total += from[(row * tiles + tile) * length + i];
    to[row * length + i] = total;
  }
};

#ifndef CAFFE_DEVICE_CODE

class TileLayer : public Layer {
 public:
  void reshape(const Blobs& bottom, const Blobs& top) override {
    const Params& own = params().message("tile_param");
    Shape shape = bottom[0]->shape();
    const int axis = shape.axis(own.integer("axis"));
    extent_ = {shape.count(0, axis), own.integer("tiles"), shape.count(axis)};
    require(extent_.middle > 0, "tiles is missing or not positive");
    shape[axis] *= extent_.middle;
    top[0]->reshape(shape);
  }

  void forward(Recorder& recorder, const Ports& ports) const override {
    recorder.map(extent_, RepeatRows{extent_.middle, extent_.inner, ports.bottom[0].data,
                                     ports.top[0].data});
  }

  void backward(Recorder& recorder, const Ports& ports) const override {
    if (!ports.bottom[0].wants_gradient) return;
    recorder.map(Extent{1, extent_.outer, extent_.inner},
                 SumTiles{extent_.middle, extent_.inner, ports.top[0].diff, ports.bottom[0].diff},
                 1, extent_.middle);
  }

 private:
  Extent extent_{};
};

REGISTER_LAYER_CLASS(Tile);

#endif

}  // namespace caffe
