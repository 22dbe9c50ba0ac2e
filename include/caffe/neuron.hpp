// Layers that apply one function to each element.
//
// The function is a functor with value(x), and with slope(x) or slope_from_output(y) if it has a
// gradient. Either is right when the layer works in place.
#pragma once

#include "caffe/layer.hpp"

namespace caffe {

template <class F>
constexpr bool kSlopeFromOutput = requires(F f) { f.slope_from_output(0.f); };

template <class F>
struct ApplyFunction {
  CAFFE_KERNEL;
  F function;
  const float* from;
  float* to;
  CAFFE_INLINE void operator()(Index i) const { to[i] = function.value(from[i]); }
};

template <class F>
struct ApplySlope {
  CAFFE_KERNEL;
  F function;
  const float *values, *from;
  float* to;

  CAFFE_INLINE void operator()(Index i) const {
    if constexpr (kSlopeFromOutput<F>) {
      to[i] = from[i] * function.slope_from_output(values[i]);
    } else {
      to[i] = from[i] * function.slope(values[i]);
    }
  }
};

CAFFE_INLINE float sigmoid(float x) { return 1 / (1 + expf(-x)); }

// The series keeps the relative precision near zero, where the quotient loses it.
CAFFE_INLINE float hyperbolic_tangent(float x) {
  const float square = x * x, far = 1 - 2 / (1 + expf(2 * x));
  return square < 0.01f ? x * (1 + square * (square * (2.f / 15) - 1.f / 3)) : far;
}

struct TanH {
  CAFFE_KERNEL;

  CAFFE_INLINE float value(float x) const { return hyperbolic_tangent(x); }
  CAFFE_INLINE float slope_from_output(float y) const { return 1 - y * y; }
};

// log(1 + exp(x)), without overflow.
CAFFE_INLINE float softplus(float x) { return max(x, 0.f) + logf(1 + expf(-fabsf(x))); }

#ifndef CAFFE_DEVICE_CODE

// F is made by F::from(layer parameters) if it has settings.
template <class F>
class NeuronLayer : public Layer {
  static constexpr bool kHasSlope = kSlopeFromOutput<F> || requires(F f) { f.slope(0.f); };
  static constexpr Index kCycles = 4;

 public:
  TypeTraits type_traits() const override { return kElementwise; }
  LayerTraits traits() const override {
    return {.in_place = true, .differentiable_bottoms = kHasSlope};
  }
  OperatorTraits operator_traits() const override { return {.same_layout = true, .by_item = true}; }

  void setup(const Blobs&, const Blobs&) override {
    if constexpr (requires { F::from(params()); }) function_ = F::from(params());
  }

  void reshape(const Blobs& bottom, const Blobs& top) override { top[0]->reshape_like(*bottom[0]); }

  void forward(Recorder& recorder, const Ports& ports) const override {
    const Port &bottom = ports.bottom[0], &top = ports.top[0];
    recorder.map(top.count(), ApplyFunction<F>{function_, bottom.data, top.data}, 1, kCycles);
  }

  void backward(Recorder& recorder, const Ports& ports) const override {
    if constexpr (kHasSlope) {
      const Port &bottom = ports.bottom[0], &top = ports.top[0];
      if (!bottom.wants_gradient) return;
      const float* const values = kSlopeFromOutput<F> ? top.data : bottom.data;
      recorder.map(top.count(), ApplySlope<F>{function_, values, top.diff, bottom.diff}, 1,
                   kCycles);
    }
  }

 private:
  F function_{};
};

#endif

}  // namespace caffe

// Registers a NeuronLayer of the functor Name as type "Name".
#ifdef CAFFE_DEVICE_CODE
#define REGISTER_NEURON_LAYER(name)
#else
#define REGISTER_NEURON_LAYER(name)               \
  using name##Layer = ::caffe::NeuronLayer<name>; \
  REGISTER_LAYER_CLASS(name)
#endif
