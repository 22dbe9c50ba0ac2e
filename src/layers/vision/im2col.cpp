#include "caffe/kernel/window.hpp"

namespace caffe {

// Gives each tap a plane of its own.
struct Unfold {
  CAFFE_KERNEL;
  Window window;
  const float* from;
  float* to;

  CAFFE_INLINE void operator()(Index plane, Index tap, Index pixel) const {
    const Window::Part origin = window.origin(window.target_at(pixel)),
                       shift = window.shift(window.tap_at(tap));
    to[(plane * window.taps() + tap) * window.targets() + pixel] =
        window.connects(origin, shift) ? from[plane * window.sources() + origin.pixel + shift.pixel]
                                       : 0;
  }
};

// `window` is transposed.
struct Refold {
  CAFFE_KERNEL;
  Window window;
  const float* from;
  float* to;

  CAFFE_INLINE void operator()(Index, Index plane, Index pixel) const {
    const Window::Part origin = window.origin(window.target_at(pixel));
    float total = 0;
    for (Index tap = 0; tap < window.taps(); ++tap) {
      const Window::Part shift = window.shift(window.tap_at(tap));
      if (!window.connects(origin, shift)) continue;
      total += from[(plane * window.taps() + tap) * window.sources() + origin.pixel + shift.pixel];
    }
    to[plane * window.targets() + pixel] = total;
  }
};

}  // namespace caffe

#ifndef CAFFE_DEVICE_CODE

#include "layers/window_params.hpp"

namespace caffe {

class Im2colLayer : public Layer {
 public:
  void reshape(const Blobs& bottom, const Blobs& top) override {
    const Params& own = params().message("convolution_param");
    const Shape& input = bottom[0]->shape();
    const int axis = input.axis(own.integer("axis"));
    window_ = read_window(own, input.axes() - axis - 1);
    const Shape size = fit_window(window_, input.slice(axis + 1));
    planes_ = input.count(0, axis + 1);
    top[0]->reshape(
        input.slice(0, axis).followed_by({input[axis] * window_.taps()}).followed_by(size));
  }

  void forward(Recorder& recorder, const Ports& ports) const override {
    recorder.map(Extent{planes_, window_.taps(), window_.targets()},
                 Unfold{window_, ports.bottom[0].data, ports.top[0].data}, 1, 16);
  }

  void backward(Recorder& recorder, const Ports& ports) const override {
    if (!ports.bottom[0].wants_gradient) return;
    recorder.map(Extent{1, planes_, window_.sources()},
                 Refold{{window_.axes, true}, ports.top[0].diff, ports.bottom[0].diff}, 1,
                 16 * window_.taps());
  }

 private:
  Window window_;
  Index planes_ = 0;
};

REGISTER_LAYER_CLASS(Im2col);

}  // namespace caffe

#endif
