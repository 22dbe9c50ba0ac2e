#include "caffe/layer.hpp"
#include "caffe/ops/embed_channels.hpp"

namespace caffe {

// Colour becomes (0, R, G, B) or (luminance, R, G, B), and grey becomes (grey, 0, 0, 0).
class ToQuaternionLayer : public Layer {
 public:
  TypeTraits type_traits() const override { return {.keeps_positions = true}; }
  void reshape(const Blobs& bottom, const Blobs& top) override {
    Shape shape = bottom[0]->shape();
    require(shape.axes() >= 2 && (shape[1] == 1 || shape[1] == 3),
            "the bottom must have 1 (grey) or 3 (colour) channels, but its shape is ", shape);
    const bool luminance =
        params().message("to_quaternion_param").string("real_part") == "LUMINANCE";
    operation_ = shape[1] == 1        ? std::make_shared<EmbedChannels>(0, 1)
                 : is_rgb(*bottom[0]) ? std::make_shared<EmbedChannels>(1, 1, luminance)
                                      : std::make_shared<EmbedChannels>(3, -1, luminance);
    shape[1] = 4;
    top[0]->reshape(shape, {.quaternions = true});
  }

  OperatorPtr lower() const override { return operation_; }

 private:
  bool is_rgb(const Blob& bottom) const {
    const Params& own = params().message("to_quaternion_param");
    if (own.has("channel_order")) return own.string("channel_order") == "RGB";
    require(bottom.meaning().colour != ColourOrder::kUnknown,
            "the data source does not show whether its images are RGB or BGR. Add "
            "to_quaternion_param { channel_order: RGB } or { channel_order: BGR }");
    return bottom.meaning().colour == ColourOrder::kRgb;
  }

  OperatorPtr operation_;
};

REGISTER_LAYER_CLASS(ToQuaternion);

}  // namespace caffe
