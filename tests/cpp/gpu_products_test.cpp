// The GPU's index arithmetic, run on the CPU against the definition of a convolution.
#include "backend/cuda/kernel/products.hpp"
#include "support.hpp"

using namespace caffe;
using namespace caffe::cuda;

namespace {

// What the tensor-core kernel computes, one quad of one row at a time.
template <class Product>
void multiply(const Product& product) {
  const bool real = product.layout.algebra == Algebra::kReal;
  for (Index job = 0; job < product.groups() * product.parts() * product.rows(); ++job) {
    const Index index = job % product.rows(), part = job / product.rows() % product.parts();
    const Index group = job / product.rows() / product.parts();
    const auto row = product.row(group, index);
    const auto terms = product.terms(index / 16 * 16, part);
    for (Index column = 0; column < product.columns(); column += real ? 4 : 1) {
      Quad sum{};
      for (Index k = terms.begin; k < terms.end; ++k) {
        const auto term = product.term(terms, k);
        const Quad a = product.a(row, term);
        const auto b = [&](int i) { return product.b(product.column(group, column + i), term); };
        if (!real) sum = sum + rounded(exact(b(0)) * exact(a));
        for (int i = 0; real && i < 4 * product.depth(); ++i) {
          sum.lanes[i % 4] += a.lanes[i / 4] * b(i % 4).lanes[i / 4];
        }
      }
      product.store(group, part, index, column * (real ? 1 : 4), sum);
    }
  }
}

// A random quaternion convolution, with its tensors in a random layout.
struct Case {
  explicit Case(int seed) : random(seed) {
    for (Axis& axis : shape.window.axes.items) {
      if (&axis == shape.window.axes.items && seed % 4 != 0) continue;
      axis = {0, 0, draw(1, 3), draw(1, 3), draw(0, 2), seed % 3 == 0 ? draw(1, 2) : 1};
      const Index reach = (axis.kernel - 1) * axis.dilation + 1;
      axis.input = max(reach - 2 * axis.pad, 1) + draw(0, 3);
      axis.output = (axis.input + 2 * axis.pad - reach) / axis.stride + 1;
    }
    const Index taps = shape.window.taps();
    shape.filter = {true, shape.inputs, shape.inputs * taps, taps};
    weights = normals(random, shape.groups * shape.outputs / 4 * shape.inputs * taps);
  }

  Index draw(Index low, Index high) { return low + Index(random() % (high - low + 1)); }

  Tensor<float> tensor(Index channels, Index pixels, bool zero) {
    const Index count = shape.items * (channels *= shape.groups) * pixels;
    float* const data =
        memory.emplace_back(zero ? std::vector<float>(count) : normals(random, count)).data();
    if (draw(0, 1)) return {data, channels, channels * pixels, 1, channels};
    return {data, channels, channels * pixels, pixels, 1};
  }
  Tensor<float> input(bool zero) { return tensor(shape.inputs, shape.window.sources(), zero); }
  Tensor<float> output(bool zero) { return tensor(shape.outputs, shape.window.targets(), zero); }

  struct Link {
    Index item, group, output, input, tap, output_pixel, input_pixel;
  };

  // Visits every product of a weight and an input. Channels count quaternions within the group.
  template <class Visit>
  void each_link(Visit visit) const {
    const Window& window = shape.window;
    for (Index pair = 0; pair < window.targets() * window.taps(); ++pair) {
      const Index tap = pair % window.taps(), target = pair / window.taps();
      Index source = 0;
      bool inside = true;
      for (int a = 0; a < kSpatialAxes; ++a) {
        const Axis& axis = window.axes[a];
        const Index at = window.target_at(target)[a] * axis.stride - axis.pad +
                         window.tap_at(tap)[a] * axis.dilation;
        inside &= at >= 0 && at < axis.input;
        source = source * axis.input + at;
      }
      const Index inputs = shape.inputs / 4, outputs = shape.outputs / 4;
      for (Index i = 0; inside && i < shape.items * shape.groups * outputs * inputs; ++i) {
        visit(Link{i / inputs / outputs / shape.groups, i / inputs / outputs % shape.groups,
                   i / inputs % outputs, i % inputs, tap, target, source});
      }
    }
  }

  std::mt19937 random;
  Convolution shape{draw(1, 18), draw(1, 2), 4 * draw(1, 3), 4 * draw(1, 3), {}, {}};
  std::vector<float> weights;
  std::vector<std::vector<float>> memory;
};

void check_close(const Tensor<float>& actual, const Tensor<float>& expected, Index items) {
  double worst = 0;
  for (Index i = 0; i < items * actual.item_stride; ++i) {
    const Index item = i / actual.item_stride, pixel = i % actual.item_stride / actual.channels;
    worst = std::max<double>(
        worst, std::abs(actual.data[actual.offset(item, pixel, i % actual.channels)] -
                        expected.data[expected.offset(item, pixel, i % actual.channels)]));
  }
  BOOST_TEST(worst < 1e-3);
}

}  // namespace

BOOST_AUTO_TEST_CASE(forward_and_input_gradient) {
  for (int seed = 0; seed < 96; ++seed) {
    Case c(seed);
    const bool transposed = c.draw(0, 1);
    const Tensor<float> source = transposed ? c.output(false) : c.input(false);
    const Tensor<float> actual = transposed ? c.input(true) : c.output(true);
    const Tensor<float> expected = transposed ? c.input(true) : c.output(true);
    c.each_link([&](const Case::Link& link) {
      const Index output = link.group * c.shape.outputs + 4 * link.output;
      const Index input = link.group * c.shape.inputs + 4 * link.input;
      const Exact w =
          exact(c.shape.filter.whole(c.weights.data(), output / 4, link.input, link.tap));
      const Exact term = transposed
                             ? conj(w) * exact(source.load<4>(link.item, link.output_pixel, output))
                             : w * exact(source.load<4>(link.item, link.input_pixel, input));
      const Index pixel = transposed ? link.input_pixel : link.output_pixel,
                  channel = transposed ? input : output;
      expected.store(link.item, pixel, channel,
                     expected.load<4>(link.item, pixel, channel) + rounded(term));
    });

    Convolution shape = c.shape;
    shape.window.transposed = transposed;
    const PackedWeights layout = PackedWeights::of(shape, Algebra(c.draw(0, 1)));
    std::vector<float> packed(layout.count(shape.groups));
    const PackWeights pack{shape, layout, c.weights.data(), 1, packed.data()};
    const Index pairs = layout.columns * layout.channels, taps = shape.window.taps();
    for (Index i = 0; i < shape.groups * pairs * taps; ++i)
      pack(i / taps / pairs, i / taps % pairs, i % taps);
    multiply(CorrelationProduct{
        {shape, source.readonly(), packed.data(), {}, {actual}}, layout, c.draw(0, 1) ? 16 : 1});
    check_close(actual, expected, shape.items);
  }
}

BOOST_AUTO_TEST_CASE(weight_gradient) {
  for (int seed = 0; seed < 48; ++seed) {
    Case c(seed);
    const Tensor<float> x = c.input(false), dy = c.output(false);
    const PartialSums layout = PartialSums::of(c.shape, Algebra::kQuaternion, c.draw(1, 3));
    std::vector<float> partials(layout.count());
    multiply(
        WeightGradientProduct{{c.shape, x.readonly(), dy.readonly()}, layout, partials.data()});

    c.each_link([&](const Case::Link& link) {
      const Exact term = exact(dy.load<4>(link.item, link.output_pixel,
                                          link.group * c.shape.outputs + 4 * link.output)) *
                         conj(exact(x.load<4>(link.item, link.input_pixel,
                                              link.group * c.shape.inputs + 4 * link.input)));
      float* const sum = &partials[layout.offset(
          0, link.group, link.tap * layout.inputs + link.input, 4 * link.output)];
      (Quad::load(sum) - rounded(term)).store(sum);
    });
    const Index part_size = layout.offset(1, 0, 0, 0);
    for (Index i = 0; i < part_size; ++i) {
      if (i / layout.columns % layout.rows == layout.rows - 1) continue;  // the bias
      float rest = 0;
      for (Index part = 0; part < layout.parts; ++part) rest += partials[part * part_size + i];
      BOOST_REQUIRE_SMALL(rest, 2e-3f);
    }
  }
}
