#include "caffe/layer.hpp"

namespace caffe {

// Moves between the matrix and its n x n blocks, which are stored one after another.
struct MoveBlocks {
  CAFFE_KERNEL;
  bool to_matrix;
  Index n, channels, pixels;  // channels counts blocks
  const float* from;
  float* to;

  CAFFE_INLINE void operator()(Index output, Index pixel, Index channel) const {
    const Index row = quotient(output, n);
    const Index block = (row * channels + channel) * pixels + pixel;
    const Index in_block = (block * n + output - row * n) * n;
    const Index in_matrix = (output * channels + channel) * n * pixels + pixel;
    for (Index q = 0; q < n; ++q) {
      const Index a = in_block + q, b = in_matrix + q * pixels;
      to[to_matrix ? b : a] = from[to_matrix ? a : b];
    }
  }
};

}  // namespace caffe

#ifndef CAFFE_DEVICE_CODE

#include "layers/product.hpp"

namespace caffe {

// y = H x + b, where H is the sum over t of the Kronecker products of S[t] and A[t]. Each block of
// H mixes the n rules, so the blocks are a pointwise convolution of S with A as its weights.
class PHMLayer : public ProductLayer {
 public:
  OperatorPtr lower() const override { return shared_from_this(); }
  OperatorTraits operator_traits() const override { return {.workspace = matrix_shape().count()}; }

  void setup(const Blobs& bottom, const Blobs&) override {
    const Params& own = params().message("phm_param");
    n_ = own.integer("n");
    outputs_ = num_output(own);
    item_ = item_of(*bottom[0]);
    require(n_ > 0 && outputs_ % n_ == 0 && item_.size_or_one(0) % n_ == 0 && item_.count() > 0,
            "n = ", n_, " must divide num_output, which is ", outputs_, ", and the bottom's ",
            item_.size_or_one(0), " channels");
    // These bounds give H the variance of PyTorch's linear layer, 1 / (3 inputs).
    const float n = float(n_), inputs = float(item_.count());
    add_parameter({n_, n_, n_}, "rule_filler", sqrtf(3) / n);
    add_parameter({n_, outputs_ / n_, item_.count() / n_}, "weight_filler", sqrtf(n / inputs));
    if (own.flag("bias_term")) add_parameter({outputs_}, "bias_filler", 1 / sqrtf(inputs));
  }

  void reshape(const Blobs& bottom, const Blobs& top) override {
    const Shape item = item_of(*bottom[0]);
    require(item.count() == item_.count() && item.count(1) == item_.count(1), "a bottom of shape ",
            bottom[0]->shape(), " does not fit weights of shape ", blobs()[1]->shape());
    top[0]->reshape({bottom[0]->shape()[0], outputs_});
  }

  void forward(Recorder& recorder, const Ports& ports) const override {
    float* const blocks = recorder.scratch(matrix_shape().count());
    mixing().forward(recorder, mixing_ports(ports, blocks));
    move_blocks(recorder, true, blocks, ports.workspace);
    product(ports).forward(recorder, product_ports(ports, nullptr));
  }

  void backward(Recorder& recorder, const Ports& ports) const override {
    const Port& weights = ports.param[1];
    const Index count = matrix_shape().count();
    const bool learns = ports.param[0].wants_gradient || weights.wants_gradient;
    float* const gradient = learns ? recorder.fresh_gradient(count) : nullptr;
    product(ports).backward(recorder, product_ports(ports, gradient));
    if (!learns) return;

    float* const blocks = recorder.scratch(count);
    move_blocks(recorder, false, gradient, blocks);
    Ports inner = mixing_ports(ports, blocks);
    float* const step = inner.bottom[0].diff = recorder.scratch(weights.count());
    mixing().backward(recorder, inner);
    if (weights.wants_gradient) {
      float* const total = recorder.started(weights.diff, weights.count());
      recorder.add(weights.count(), total, step, total);
    }
  }

 private:
  static Shape item_of(const Blob& bottom) {
    require(bottom.shape().axes() >= 2, "the bottom needs a batch axis and a channel axis");
    return bottom.shape_before_flatten().slice(1);
  }

  Shape matrix_shape() const { return {outputs_, item_.count()}; }
  Index block_count() const { return matrix_shape().count() / n_ / n_; }

  void add_parameter(const Shape& shape, std::string_view filler, float bound) {
    const Params& own = params().message("phm_param");
    Blob& blob = add_blob(shape);
    const Random random = draw_random();
    if (own.has(filler)) return Filler(own.message(filler), shape).fill(blob, random);
    float* const values = blob.data()->write();
    for (Index i = 0; i < blob.count(); ++i) values[i] = bound * (2 * random.uniform(i) - 1);
  }

  Convolve mixing() const {
    Convolution shape{1, 1, n_, n_ * n_, {}, {false, n_, 1, n_ * n_}};
    shape.window.axes[1] = {outputs_ / n_, outputs_ / n_, 1};
    shape.window.axes[2] = {item_.count() / n_, item_.count() / n_, 1};
    return {shape, true};
  }

  Ports mixing_ports(const Ports& ports, float* blocks) const {
    Port weights = ports.param[1];
    weights.shape = {1, n_, block_count()};
    const Port mixed{{1, n_ * n_, block_count()}, blocks, blocks, false, true, true};
    return {{weights}, {mixed}, {ports.param[0]}, nullptr};
  }

  Convolve product(const Ports& ports) const {
    return dense(ports.top[0].shape[0], item_.count(), outputs_);
  }

  Ports product_ports(Ports ports, float* gradient) const {
    ports.param.erase(ports.param.begin());
    ports.param[0] = {matrix_shape(), ports.workspace, gradient, gradient != nullptr};
    return ports;
  }

  void move_blocks(Recorder& recorder, bool to_matrix, const float* from, float* to) const {
    const Index channels = item_.size_or_one(0) / n_, pixels = item_.count(1);
    recorder.map(Extent{outputs_, pixels, channels},
                 MoveBlocks{to_matrix, n_, channels, pixels, from, to}, 1, n_);
  }

  Index n_ = 0, outputs_ = 0;
  Shape item_;
};

REGISTER_LAYER_CLASS(PHM);

}  // namespace caffe

#endif
