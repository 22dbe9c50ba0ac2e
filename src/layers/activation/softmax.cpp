#include "layers/loss/classes.hpp"

namespace caffe {

struct SoftmaxGradient {
  CAFFE_KERNEL;
  ClassAxis axis;
  const float *probabilities, *from;
  float* to;

  template <class Team>
  CAFFE_INLINE void operator()(Index position, Team team) const {
    float mean = 0;
    for (Index c = team.rank; c < axis.classes; c += team.size) {
      mean += probabilities[axis.offset(position, c)] * from[axis.offset(position, c)];
    }
    mean = team.sum(mean);
    for (Index c = team.rank; c < axis.classes; c += team.size) {
      const Index i = axis.offset(position, c);
      to[i] = probabilities[i] * (from[i] - mean);
    }
  }
};

#ifndef CAFFE_DEVICE_CODE

class SoftmaxLayer : public Layer {
 public:
  TypeTraits type_traits() const override { return {.keeps_channel_order = true}; }
  LayerTraits traits() const override { return {.in_place = true}; }

  void reshape(const Blobs& bottom, const Blobs& top) override {
    axis_ = class_axis(bottom[0]->shape(), params().message("softmax_param").integer("axis"));
    top[0]->reshape(bottom[0]->shape());
  }

  void forward(Recorder& recorder, const Ports& ports) const override {
    map_positions(recorder, axis_, Probabilities{axis_, ports.bottom[0].data, ports.top[0].data});
  }

  void backward(Recorder& recorder, const Ports& ports) const override {
    const Port &bottom = ports.bottom[0], &top = ports.top[0];
    if (!bottom.wants_gradient) return;
    recorder.map(axis_.positions, SoftmaxGradient{axis_, top.data, top.diff, bottom.diff},
                 axis_.classes);
  }

 private:
  ClassAxis axis_{};
};

REGISTER_LAYER_CLASS(Softmax);

#endif

}  // namespace caffe
