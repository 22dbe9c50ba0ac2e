#include "caffe/kernel/convolution.hpp"
#include "caffe/kernel/quaternion.hpp"

namespace caffe {

// A real blob with a 4 x 4 block for each quaternion of a weight blob. For w = (r, v), w x w* keeps
// the parts of x apart. It scales the real part by |w|^2, and the vector part by |w|^2 I + B, where
// B = 2 (v v' - |v|^2 I + r [v]x).
struct RotationBlocks {
  // Keeps a weight of zero harmless. PyTorch's quaternion libraries have the same value.
  static constexpr float kEps = 1e-4f;
  Filter filter;
  Index taps;
  bool transposed, unit;

  CAFFE_INLINE Role role_of(int) const { return Role::kFixed; }

  CAFFE_INLINE Index weight(Index row, Index quad, Index tap, int component) const {
    return filter.offset(row, 4 * quad + component, tap);
  }
  CAFFE_INLINE Array<float, 4> read(const float* weights, Index row, Index quad, Index tap) const {
    return {weights[weight(row, quad, tap, 0)], weights[weight(row, quad, tap, 1)],
            weights[weight(row, quad, tap, 2)], weights[weight(row, quad, tap, 3)]};
  }

  // Of the factor from component q of an input to component p of an output.
  CAFFE_INLINE Index entry(Index row, Index quad, Index tap, int p, int q) const {
    return ((4 * row + (transposed ? q : p)) * filter.channels + 4 * quad + (transposed ? p : q)) *
               taps +
           tap;
  }
};

struct ExpandRotations {
  CAFFE_KERNEL;
  RotationBlocks blocks;
  const float* weights;
  float* matrix;

  CAFFE_INLINE void operator()(Index row, Index quad, Index tap) const {
    const Array<float, 4> w = blocks.read(weights, row, quad, tap);
    const float vector = w[1] * w[1] + w[2] * w[2] + w[3] * w[3], norm = w[0] * w[0] + vector;
    const float factor = blocks.unit ? 2 / (norm + blocks.kEps) : 2;
    CAFFE_UNROLL
    for (int n = 0; n < 16; ++n) {
      const int p = n / 4, q = n % 4;
      float value = n == 0 && !blocks.unit ? norm : 0;
      if (p > 0 && q > 0) {
        value = p == q ? (blocks.unit ? 1 : norm) + factor * (w[p] * w[p] - vector)
                       : factor * (w[p] * w[q] - hamilton_sign(p, q) * w[0] * w[p ^ q]);
      }
      matrix[blocks.entry(row, quad, tap, p, q)] = value;
    }
  }
};

struct FoldRotationGradient {
  CAFFE_KERNEL;
  RotationBlocks blocks;
  const float *weights, *matrix_gradient;
  Accumulator gradient;

  CAFFE_INLINE void operator()(Index row, Index quad, Index tap) const {
    const Array<float, 4> w = blocks.read(weights, row, quad, tap);
    const auto g = [&](int p, int q) {
      return matrix_gradient[blocks.entry(row, quad, tap, p, q)];
    };
    const float trace = g(1, 1) + g(2, 2) + g(3, 3);
    Array<float, 4> through_b{};
    CAFFE_UNROLL
    for (int p = 1; p < 4; ++p) {
      const int q = p % 3 + 1, s = p ^ q;
      const float twist = g(s, q) - g(q, s);
      through_b[0] += 2 * twist * w[p];
      through_b[p] = 2 * (twist * w[0] + 2 * (g(p, p) - trace) * w[p] + (g(p, q) + g(q, p)) * w[q] +
                          (g(p, s) + g(s, p)) * w[s]);
    }
    float norm = 0, along = 0;
    CAFFE_UNROLL
    for (int c = 0; c < 4; ++c) norm += w[c] * w[c], along += w[c] * through_b[c];
    const float factor = blocks.unit ? 1 / (norm + blocks.kEps) : 1;
    const float radial = blocks.unit ? -factor * along : 2 * (trace + g(0, 0));
    CAFFE_UNROLL
    for (int c = 0; c < 4; ++c)
      gradient.add(blocks.weight(row, quad, tap, c), factor * (through_b[c] + radial * w[c]));
  }
};

}  // namespace caffe

#ifndef CAFFE_DEVICE_CODE

#include "caffe/error.hpp"
#include "ops/rotate.hpp"

namespace caffe {
namespace {

class Rotate final : public Operator {
 public:
  Rotate(const Convolve& product, bool unit)
      : blocks_{product.shape.filter, product.shape.window.taps(), product.shape.window.transposed,
                unit},
        quaternions_{product.shape.groups * product.shape.outputs / 4, blocks_.filter.channels / 4,
                     blocks_.taps},
        real_(product) {
    const Index channels = blocks_.filter.channels;
    real_.shape.filter = {false, channels, channels * blocks_.taps, blocks_.taps};
  }

  OperatorTraits operator_traits() const override { return real_.operator_traits(); }

  void forward(Recorder& recorder, const Ports& ports) const override {
    real_.forward(recorder, expanded(recorder, ports, nullptr));
  }

  void backward(Recorder& recorder, const Ports& ports) const override {
    const Port& weights = ports.param[0];
    const bool learns = weights.wants_gradient && real_.shape.items > 0;
    float* const gradient = learns ? recorder.fresh_gradient(reals()) : nullptr;
    real_.backward(recorder, expanded(recorder, ports, gradient));
    if (!learns) return;
    recorder.map(
        quaternions_,
        FoldRotationGradient{blocks_, weights.data, gradient, weights.accumulator(recorder)}, 1,
        kCycles);
  }

 private:
  static constexpr Index kCycles = 32;

  Index reals() const { return 16 * quaternions_.count(); }

  // Like packing, the expansion runs again only when the weights change.
  Ports expanded(Recorder& recorder, Ports ports, float* gradient) const {
    const float* const weights = ports.param[0].data;
    const std::string key =
        text(weights, " rotations ",
             Shape{blocks_.unit, blocks_.transposed, blocks_.taps, blocks_.filter.channel_stride});
    const float* const matrix = recorder.once(key, [&] {
      float* const made = recorder.scratch(reals());
      recorder.map(quaternions_, ExpandRotations{blocks_, weights, made}, 1, kCycles);
      return made;
    });
    ports.param[0] = {{reals()}, const_cast<float*>(matrix), gradient, gradient != nullptr};
    return ports;
  }

  RotationBlocks blocks_;
  Extent quaternions_;
  Convolve real_;
};

}  // namespace

OperatorPtr rotation_form(const Convolve& product, bool unit) {
  return std::make_shared<Rotate>(product, unit);
}

}  // namespace caffe

#endif
