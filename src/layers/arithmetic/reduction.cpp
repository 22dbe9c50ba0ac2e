#include "caffe/layer.hpp"

namespace caffe {

struct Reduction {
  enum Kind { kPlain, kAbsolute, kSquared };
  Kind kind;
  Index length;
  float scale;

  CAFFE_INLINE float term(float x) const {
    return kind == kPlain ? x : kind == kAbsolute ? fabsf(x) : x * x;
  }
  CAFFE_INLINE float slope(float x) const {
    return kind == kPlain ? 1 : kind == kAbsolute ? float(x > 0) - float(x < 0) : 2 * x;
  }
};

struct ReduceRows {
  CAFFE_KERNEL;
  Reduction reduction;
  const float* from;
  float* to;

  template <class Team>
  CAFFE_INLINE void operator()(Index row, Team team) const {
    float total = 0;
    for (Index i = team.rank; i < reduction.length; i += team.size) {
      total += reduction.term(from[row * reduction.length + i]);
    }
    total = team.sum(total);
    if (team.rank == 0) to[row] = total * reduction.scale;
  }
};

struct SpreadOverRows {
  CAFFE_KERNEL;
  Reduction reduction;
  const float *input, *from;
  float* to;

  CAFFE_INLINE void operator()(Index, Index row, Index i) const {
    const Index at = row * reduction.length + i;
    to[at] = from[row] * reduction.scale * reduction.slope(input[at]);
  }
};

#ifndef CAFFE_DEVICE_CODE

class ReductionLayer : public Layer {
 public:
  void reshape(const Blobs& bottom, const Blobs& top) override {
    const Params& own = params().message("reduction_param");
    const Shape& shape = bottom[0]->shape();
    const int axis = shape.axis(own.integer("axis"));
    const std::string& operation = own.string("operation");
    reduction_ = {operation == "ASUM"    ? Reduction::kAbsolute
                  : operation == "SUMSQ" ? Reduction::kSquared
                                         : Reduction::kPlain,
                  shape.count(axis),
                  own.real("coeff") / float(operation == "MEAN" ? shape.count(axis) : 1)};
    top[0]->reshape(shape.slice(0, axis));
  }

  void forward(Recorder& recorder, const Ports& ports) const override {
    const Port& top = ports.top[0];
    recorder.map(top.count(), ReduceRows{reduction_, ports.bottom[0].data, top.data},
                 reduction_.length);
  }

  void backward(Recorder& recorder, const Ports& ports) const override {
    const Port &bottom = ports.bottom[0], &top = ports.top[0];
    if (!bottom.wants_gradient) return;
    recorder.map(Extent{1, top.count(), reduction_.length},
                 SpreadOverRows{reduction_, bottom.data, top.diff, bottom.diff});
  }

 private:
  Reduction reduction_{};
};

REGISTER_LAYER_CLASS(Reduction);

#endif

}  // namespace caffe
