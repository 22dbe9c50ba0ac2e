#include "layers/loss/classes.hpp"

namespace caffe {

// Of equal values, the one with the highest index comes first. Either output may be null.
struct TopValues {
  CAFFE_KERNEL;
  ClassAxis from_axis, to_axis;
  Index top_k;
  const float* from;
  float *indices, *values;

  template <class Team>
  CAFFE_INLINE void operator()(Index position, Team team) const {
    float last_value = 0, last_index = 0;
    for (Index k = 0; k < top_k; ++k) {
      float best = 0, index = -1;
      for (Index c = team.rank; c < from_axis.classes; c += team.size) {
        const float value = from[from_axis.offset(position, c)];
        const bool is_left =
            k == 0 || value < last_value || (value == last_value && float(c) < last_index);
        if (is_left && (index < 0 || value >= best)) best = value, index = float(c);
      }
      last_value = team.max(index < 0 ? logf(0.f) : best);
      last_index = team.max(best == last_value ? index : -1);
      if (team.rank != 0) continue;
      if (indices) indices[to_axis.offset(position, k)] = last_index;
      if (values) values[to_axis.offset(position, k)] = last_value;
    }
  }
};

#ifndef CAFFE_DEVICE_CODE

class ArgMaxLayer : public Layer {
 public:
  LayerTraits traits() const override { return {.differentiable_bottoms = 0}; }

  void reshape(const Blobs& bottom, const Blobs& top) override {
    Shape shape = bottom[0]->shape();
    const Index top_k = own().integer("top_k");
    if (own().has("axis")) {
      from_ = class_axis(shape, own().integer("axis"));
      to_ = {from_.positions, top_k, from_.inner};
      shape[shape.axis(own().integer("axis"))] = top_k;
    } else {
      const Index rows = own().flag("out_max_val") ? 2 : 1;
      from_ = {shape.size_or_one(0), shape.count(1), 1};
      to_ = {from_.positions, rows * top_k, 1};
      shape = Shape{from_.positions, rows, top_k}.followed_by(Shape(max(shape.axes() - 3, 0), 1));
    }
    require(top_k >= 1 && top_k <= from_.classes, "top_k must be 1 to ", from_.classes, ", not ",
            top_k);
    top[0]->reshape(shape);
  }

  void forward(Recorder& recorder, const Ports& ports) const override {
    const Index top_k = own().integer("top_k");
    const bool with_values = own().flag("out_max_val"),
               only_values = with_values && own().has("axis");
    float* const top = ports.top[0].data;
    recorder.map(from_.positions,
                 TopValues{from_, to_, top_k, ports.bottom[0].data, only_values ? nullptr : top,
                           only_values   ? top
                           : with_values ? top + top_k
                                         : nullptr},
                 from_.classes);
  }

 private:
  const Params& own() const { return params().message("argmax_param"); }

  ClassAxis from_{}, to_{};
};

REGISTER_LAYER_CLASS(ArgMax);

#endif

}  // namespace caffe
