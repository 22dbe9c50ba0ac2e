#include "layers/shape/transposition.hpp"

namespace caffe {

// YOLOv2's layer. It has the shapes of space-to-depth, but Darknet's own order of elements.
class ReorgLayer : public TransposingLayer {
 public:
  void reshape(const Blobs& bottom, const Blobs& top) override {
    const Params& own = params().message("reorg_param");
    const Shape& shape = bottom[0]->shape();
    require_images(shape);
    const Index s = own.integer("stride"), items = shape[0], channels = shape[1], height = shape[2],
                width = shape[3];
    require(s > 0, "stride is missing or zero");
    require(s <= channels && channels % (s * s) == 0, "the square of stride ", s,
            " must divide the bottom's ", channels, " channels");
    const Index fewer = channels / (s * s);
    if (own.flag("reverse")) {
      transposition_ = {{items, s, s, fewer, height, width}, {0, 3, 4, 1, 5, 2}};
      return top[0]->reshape({items, fewer, height * s, width * s});
    }
    require(height % s == 0 && width % s == 0, "stride ", s,
            " must divide the height and width of the bottom, of shape ", shape);
    transposition_ = {{items, fewer, height, s, width, s}, {0, 3, 5, 1, 2, 4}};
    top[0]->reshape({items, channels * s * s, height / s, width / s});
  }
};

REGISTER_LAYER_CLASS(Reorg);

}  // namespace caffe
