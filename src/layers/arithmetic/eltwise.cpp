#include "caffe/layer.hpp"

namespace caffe {

// to = a * p + b * q, or only the first term if b is null.
struct WeightedSum {
  CAFFE_KERNEL;
  const float *a, *b;
  float p, q;
  float* to;
  CAFFE_INLINE void operator()(Index i) const { to[i] = b ? a[i] * p + b[i] * q : a[i] * p; }
};

struct Multiply {
  CAFFE_KERNEL;
  const float *a, *b;
  float* to;
  CAFFE_INLINE void operator()(Index i) const { to[i] = a[i] * b[i]; }
};

// As in Caffe, the second bottom wins a tie with the first, and later ones lose theirs.
struct KeepLarger {
  CAFFE_KERNEL;
  const float *best, *rival;
  float number;
  float *to, *winners;

  CAFFE_INLINE void operator()(Index i) const {
    const bool wins = number == 1 ? !(best[i] > rival[i]) : rival[i] > best[i];
    to[i] = wins ? rival[i] : best[i];
    winners[i] = wins ? number : number == 1 ? 0 : winners[i];
  }
};

struct ToWinner {
  CAFFE_KERNEL;
  const float *winners, *from;
  float number;
  float* to;
  CAFFE_INLINE void operator()(Index i) const { to[i] = winners[i] == number ? from[i] : 0; }
};

#ifndef CAFFE_DEVICE_CODE

class EltwiseLayer : public Layer {
 public:
  TypeTraits type_traits() const override { return kElementwise; }
  LayerTraits traits() const override { return {.bottoms = {2, Arity::kAny}, .in_place = true}; }
  OperatorTraits operator_traits() const override {
    return {.same_layout = true,
            .workspace = operation() == "MAX" ? count_ : 0,
            .adds_bottoms = operation() == "SUM" && coeff(0) == 1 && coeff(1) == 1,
            .by_item = true};
  }

  void reshape(const Blobs& bottom, const Blobs& top) override {
    const int given = own().size("coeff");
    require(given == 0 || (given == std::ssize(bottom) && operation() != "PROD"),
            "coeff is for a SUM, with one value for each of its bottoms");
    for (const BlobPtr& blob : bottom) {
      require(blob->shape() == bottom[0]->shape(),
              "the bottoms have different shapes: ", bottom[0]->shape(), " and ", blob->shape());
    }
    count_ = bottom[0]->count();
    top[0]->reshape_like(*bottom[0]);
  }

  void forward(Recorder& recorder, const Ports& ports) const override {
    const Index count = ports.top[0].count();
    float* const to = ports.top[0].data;
    for (int i = 1; i < std::ssize(ports.bottom); ++i) {
      const float *const a = i == 1 ? ports.bottom[0].data : to, *const b = ports.bottom[i].data;
      if (operation() == "SUM")
        recorder.map(count, WeightedSum{a, b, i == 1 ? coeff(0) : 1, coeff(i), to});
      if (operation() == "PROD") recorder.map(count, Multiply{a, b, to});
      if (operation() == "MAX")
        recorder.map(count, KeepLarger{a, b, float(i), to, ports.workspace});
    }
  }

  // The first bottom comes last, since in place its diff is the top's.
  void backward(Recorder& recorder, const Ports& ports) const override {
    for (int i = int(ports.bottom.size()) - 1; i >= 0; --i) {
      const Port& bottom = ports.bottom[i];
      const float* from = ports.top[0].diff;
      if (!bottom.wants_gradient) continue;
      if (operation() == "SUM")
        recorder.map(count_, WeightedSum{from, nullptr, coeff(i), 0, bottom.diff});
      if (operation() == "MAX")
        recorder.map(count_, ToWinner{ports.workspace, from, float(i), bottom.diff});
      for (const Port& other : ports.bottom) {
        if (operation() != "PROD" || &other == &bottom) continue;
        recorder.map(count_, Multiply{from, other.data, bottom.diff});
        from = bottom.diff;
      }
    }
  }

 private:
  const Params& own() const { return params().message("eltwise_param"); }
  const std::string& operation() const { return own().string("operation"); }
  float coeff(int i) const { return own().has("coeff") ? own().real("coeff", i) : 1; }

  Index count_ = 0;
};

REGISTER_LAYER_CLASS(Eltwise);

#endif

}  // namespace caffe
