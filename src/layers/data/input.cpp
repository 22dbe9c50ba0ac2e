#include "caffe/layer.hpp"

namespace caffe {

class InputLayer : public Layer {
 public:
  LayerTraits traits() const override { return {{0, 0}, {1, Arity::kAny}}; }

  void setup(const Blobs&, const Blobs& top) override {
    const Params& input = params().message("input_param");
    const int shapes = input.size("shape");
    require(shapes <= 1 || shapes == std::ssize(top), "there are ", shapes, " shapes for ",
            top.size(), " tops");
    for (int i = 0; i < std::ssize(top); ++i) {
      top[i]->reveal();
      if (shapes) top[i]->reshape(input.message("shape", shapes == 1 ? 0 : i).integers("dim"));
    }
  }

  // The user shapes the tops.
  void reshape(const Blobs&, const Blobs&) override {}
};

REGISTER_LAYER_CLASS(Input);

}  // namespace caffe
