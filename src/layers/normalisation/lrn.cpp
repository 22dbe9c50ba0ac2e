#include "caffe/layer.hpp"

namespace caffe {

// Sums along the middle axis of (outer, size, inner), over `reach` elements to each side. With a
// known reach, the CPU's loop over the elements can use vectors.
template <int KnownReach>
struct NeighbourSums {
  CAFFE_KERNEL;
  Index size, inner, reach;
  const float* from;
  float* to;

  CAFFE_INLINE void operator()(Index, Index outer, Index i) const {
    const float* const row = from + outer * size * inner;
    float total = row[i];
    for (Index step = 1; step <= (KnownReach ? KnownReach : reach); ++step) {
      const Index distance = step * inner;
      total += (i >= distance ? row[i - distance] : 0) +
               (i + distance < size * inner ? row[i + distance] : 0);
    }
    to[outer * size * inner + i] = total;
  }
};

struct Squares {
  CAFFE_KERNEL;
  const float* from;
  float* to;
  CAFFE_INLINE void operator()(Index i) const { to[i] = from[i] * from[i]; }
};

struct Response {
  float k, alpha, beta;
  const float* sums;  // of the neighbours' squares

  CAFFE_INLINE float base(Index i) const { return k + alpha * sums[i]; }
  CAFFE_INLINE float factor(Index i) const {
    // The default needs no logarithm.
    return beta == 0.75f ? 1 / sqrtf(base(i) * sqrtf(base(i))) : powf(base(i), -beta);
  }
};

struct Respond {
  CAFFE_KERNEL;
  Response response;
  const float* from;
  float* to;
  CAFFE_INLINE void operator()(Index i) const { to[i] = from[i] * response.factor(i); }
};

// The gradient of the loss with respect to each sum of squares.
struct ResponseSensitivity {
  CAFFE_KERNEL;
  Response response;
  const float *output, *gradient;
  float* to;
  CAFFE_INLINE void operator()(Index i) const {
    to[i] = -response.alpha * response.beta * gradient[i] * output[i] / response.base(i);
  }
};

struct ResponseGradient {
  CAFFE_KERNEL;
  Response response;
  const float *input, *gradient, *sensitivities;
  float* to;
  CAFFE_INLINE void operator()(Index i) const {
    to[i] = gradient[i] * response.factor(i) + 2 * input[i] * sensitivities[i];
  }
};

#ifndef CAFFE_DEVICE_CODE

class LRNLayer : public Layer {
 public:
  TypeTraits type_traits() const override { return {.keeps_positions = true}; }
  LayerTraits traits() const override { return {.in_place = true}; }
  OperatorTraits operator_traits() const override {
    return {.same_layout = true, .workspace = count_, .by_item = true};
  }

  void reshape(const Blobs& bottom, const Blobs& top) override {
    require(own().integer("local_size") % 2 == 1, "local_size must be odd");
    require_images(bottom[0]->shape());
    count_ = bottom[0]->count();
    top[0]->reshape_like(*bottom[0]);
  }

  void forward(Recorder& recorder, const Ports& ports) const override {
    const Port& bottom = ports.bottom[0];
    float* const squares = recorder.scratch(bottom.count());
    recorder.map(bottom.count(), Squares{bottom.data, squares});
    sum_neighbours(recorder, bottom, squares, ports.workspace);
    recorder.map(bottom.count(), Respond{response(ports), bottom.data, ports.top[0].data}, 1, 4);
  }

  void backward(Recorder& recorder, const Ports& ports) const override {
    const Port &bottom = ports.bottom[0], &top = ports.top[0];
    if (!bottom.wants_gradient) return;
    float *const each = recorder.scratch(bottom.count()), *const sums =
                                                              recorder.scratch(bottom.count());
    recorder.map(bottom.count(), ResponseSensitivity{response(ports), top.data, top.diff, each});
    sum_neighbours(recorder, bottom, each, sums);
    recorder.map(bottom.count(),
                 ResponseGradient{response(ports), bottom.data, top.diff, sums, bottom.diff}, 1, 4);
  }

 private:
  static constexpr int kUsualReach = 2;  // of the default local_size

  const Params& own() const { return params().message("lrn_param"); }
  bool across_channels() const { return own().string("norm_region") == "ACROSS_CHANNELS"; }

  Response response(const Ports& ports) const {
    const float size = float(own().integer("local_size"));
    if (across_channels())
      return {own().real("k"), own().real("alpha") / size, own().real("beta"), ports.workspace};
    return {1, own().real("alpha") / (size * size), own().real("beta"), ports.workspace};
  }

  void sum_neighbours(Recorder& recorder, const Port& port, const float* from, float* to) const {
    const Input view = port.read_data();
    const auto along = [&](Index size, Index inner, const float* source, float* target) {
      const Index reach = min(own().integer("local_size") / 2, size - 1);
      const Extent extent{1, port.count() / (size * inner), size * inner};
      reach == kUsualReach
          ? recorder.map(extent, NeighbourSums<kUsualReach>{size, inner, reach, source, target}, 1,
                         4)
          : recorder.map(extent, NeighbourSums<0>{size, inner, reach, source, target}, 1, 4);
    };
    if (across_channels()) return along(view.channels, view.channel_stride, from, to);
    float* const rows = recorder.scratch(port.count());
    along(port.shape[3], view.pixel_stride, from, rows);
    along(port.shape[2], view.pixel_stride * port.shape[3], rows, to);
  }

  Index count_ = 0;
};

REGISTER_LAYER_CLASS(LRN);

#endif

}  // namespace caffe
