// The backend that judges the others: one thread, no wide vectors, and products by their
// definition.
#include "caffe/recorder.hpp"

namespace caffe::cpu {
namespace {

// Calls visit(source pixel) unless the tap meets padding.
void through_tap(const Window& window, Index target, Index tap, auto visit) {
  const Window::Part origin = window.origin(window.target_at(target));
  const Window::Part shift = window.shift(window.tap_at(tap));
  if (window.connects(origin, shift)) visit(origin.pixel + shift.pixel);
}

float element(const Input& tensor, Index item, Index pixel, Index channel) {
  return tensor.data[tensor.offset(item, pixel, channel)];
}

struct PlainCorrelation {
  Correlation product;

  void operator()(Index item, Index group, Index pixel) const {
    const Convolution& shape = product.shape;
    const Input source = product.source.group(group, shape.source_channels());
    std::vector<double> sums(round_up(shape.target_channels(), 4));
    for (Index tap = 0; tap < shape.window.taps(); ++tap) {
      through_tap(shape.window, pixel, tap, [&](Index from) {
        for (Index t = 0; t < shape.target_channels(); ++t) {
          for (Index s = 0; s < source.channels; ++s) {
            sums[t] += double(shape.real_weight(product.weights, group, t, s, tap)) *
                       element(source, item, from, s);
          }
        }
      });
    }
    for (Index c = 0; c < shape.target_channels(); c += 4) {
      product.finish(group, item, pixel, c,
                     Quad::repeat(sums[c], sums[c + 1], sums[c + 2], sums[c + 3]));
    }
  }
};

struct PlainWeightGradient {
  WeightGradient product;
  PartialSums layout;
  float* partials;

  void operator()(Index group, Index tap, Index c) const {
    const Convolution& shape = product.shape;
    const Input input = product.input.group(group, shape.inputs);
    const Input gradient = product.output_gradient.group(group, shape.outputs);
    std::vector<double> sums(layout.columns);
    for (Index pixel = 0; pixel < shape.window.targets(); ++pixel) {
      through_tap(shape.window, pixel, tap, [&](Index from) {
        for (Index item = 0; item < shape.items; ++item) {
          for (Index o = 0; o < shape.outputs; ++o)
            sums[o] += double(element(input, item, from, c)) * element(gradient, item, pixel, o);
        }
      });
    }
    std::ranges::copy(sums, partials + layout.offset(0, group, tap * shape.inputs + c, 0));
  }
};

class PlainBackend final : public Backend {
 public:
  bool is_gpu() const override { return false; }
  std::string name() const override { return "the plain CPU path"; }
  std::shared_ptr<void> allocate(Index bytes) override { return allocate_host(bytes); }

  std::unique_ptr<Executable> compile(std::vector<Stage> stages) override {
    return cpu_backend(1)->compile(std::move(stages));
  }

  Workgroups workgroups(Index quads, Index slots, Index) const override {
    return {1, 4, slots, quads};
  }

  void correlate(Recorder& recorder, const Correlation& product) const override {
    const Convolution& shape = product.shape;
    record(recorder, {shape.items, shape.groups, shape.window.targets()},
           PlainCorrelation{product});
  }

  Partials weight_gradient(Recorder& recorder, const WeightGradient& product) const override {
    const Convolution& shape = product.shape;
    const PartialSums layout = PartialSums::of(shape, Algebra::kReal, 1);
    float* const partials = recorder.scratch(layout.count());
    record(recorder, {shape.groups, shape.window.taps(), shape.inputs},
           PlainWeightGradient{product, layout, partials});
    return {.layout = layout, .values = partials, .has_bias = false};
  }

 private:
  template <class F>
  static void record(Recorder& recorder, Extent extent, const F& functor) {
    recorder.add(Map<F>{extent, functor}, {baseline_task<Map<F>>, extent.count()}, {});
  }
};

}  // namespace
}  // namespace caffe::cpu

caffe::BackendPtr caffe::plain_backend() { return std::make_shared<cpu::PlainBackend>(); }
