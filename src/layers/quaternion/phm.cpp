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

#include "layers/quaternion/phm.hpp"
#include "layers/vision/convolution.hpp"

namespace caffe {
namespace {

// A product whose real weights H are the sum over t of the Kronecker products of S[t] and A[t].
// Each block of H mixes the n rules, so the blocks are a pointwise convolution of S with A as its
// weights.
class KroneckerProduct final : public Operator {
 public:
  // `matrix` is H's outputs, channels and pixels.
  KroneckerProduct(OperatorPtr product, Index n, Shape matrix)
      : product_(std::move(product)), n_(n), matrix_(std::move(matrix)) {}

  OperatorTraits operator_traits() const override {
    OperatorTraits traits = product_->operator_traits();
    traits.workspace = matrix_.count();
    return traits;
  }

  void forward(Recorder& recorder, const Ports& ports) const override {
    float* const blocks = recorder.scratch(matrix_.count());
    mixing().forward(recorder, mixing_ports(ports, blocks));
    move_blocks(recorder, true, blocks, ports.workspace);
    product_->forward(recorder, product_ports(ports, nullptr));
  }

  void backward(Recorder& recorder, const Ports& ports) const override {
    const Port& weights = ports.param[1];
    const bool learns =
        ports.top[0].count() > 0 && (ports.param[0].wants_gradient || weights.wants_gradient);
    float* const gradient = learns ? recorder.fresh_gradient(matrix_.count()) : nullptr;
    product_->backward(recorder, product_ports(ports, gradient));
    if (!learns) return;

    float* const blocks = recorder.scratch(matrix_.count());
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
  Index block_count() const { return matrix_.count() / n_ / n_; }

  Convolve mixing() const {
    Convolution shape{1, 1, n_, n_ * n_, {}, {false, n_, 1, n_ * n_}};
    shape.window.axes[1] = {matrix_[0] / n_, matrix_[0] / n_, 1};
    shape.window.axes[2] = {matrix_.count(1) / n_, matrix_.count(1) / n_, 1};
    return {shape, true};
  }

  Ports mixing_ports(const Ports& ports, float* blocks) const {
    Port weights = ports.param[1];
    weights.shape = {1, n_, block_count()};
    const Port mixed{{1, n_ * n_, block_count()}, blocks, blocks, false, true, true};
    return {{weights}, {mixed}, {ports.param[0]}, nullptr};
  }

  Ports product_ports(Ports ports, float* gradient) const {
    ports.param.erase(ports.param.begin());
    ports.param[0] = {matrix_, ports.workspace, gradient, gradient != nullptr};
    return ports;
  }

  void move_blocks(Recorder& recorder, bool to_matrix, const float* from, float* to) const {
    const Index channels = matrix_[1] / n_, pixels = matrix_.count(2);
    recorder.map(Extent{matrix_[0], pixels, channels},
                 MoveBlocks{to_matrix, n_, channels, pixels, from, to}, 1, n_);
  }

  OperatorPtr product_;
  Index n_;
  Shape matrix_;
};

}  // namespace

OperatorPtr phm_form(OperatorPtr product, Index n, Shape matrix) {
  return std::make_shared<KroneckerProduct>(std::move(product), n, std::move(matrix));
}

// The default bounds give H the variance of PyTorch's layers, 1 / (3 inputs).
void add_phm_parameters(Layer& layer, const Params& own, const Shape& weights, Random random) {
  const Params& phm = layer.params().message("phm_param");
  const auto add = [&](const Shape& shape, const Params& params, std::string_view filler,
                       float bound) {
    Blob& blob = layer.add_blob(shape);
    const Random draws = random.fork(layer.blobs().size());
    if (params.has(filler)) return Filler(params.message(filler), shape).fill(blob, draws);
    float* const values = blob.data()->write();
    for (Index i = 0; i < blob.count(); ++i) values[i] = bound * (2 * draws.uniform(i) - 1);
  };
  const Index n = phm.integer("n");
  const float inputs = float(weights.count(1));
  add({n, n, n}, phm, "rule_filler", sqrtf(3) / float(n));
  add(Shape{n, weights[0] / n, weights[1] / n}.followed_by(weights.slice(2)), own, "weight_filler",
      sqrtf(float(n) / inputs));
  if (own.flag("bias_term")) add({weights[0]}, own, "bias_filler", 1 / sqrtf(inputs));
}

Index checked_phm_n(const Layer& layer, Index outputs, Index channels, std::string_view within) {
  const Index n = layer.params().message("phm_param").integer("n");
  require(n > 0 && outputs % n == 0 && channels % n == 0, "n = ", n, " must divide the ", outputs,
          " outputs and the ", channels, " input channels", within);
  return n;
}

void require_only_rule(const Layer& layer, std::string_view home) {
  for (const char* field : {"num_output", "bias_term", "weight_filler", "bias_filler", "axis"})
    require(!layer.params().message("phm_param").has(field), field, " belongs in ", home);
}

class PHMLayer : public ProductLayer {
 public:
  void setup(const Blobs& bottom, const Blobs&) override {
    const Params& own = params().message("phm_param");
    outputs_ = num_output(own);
    require(bottom[0]->shape().axes() >= 2, "the bottom needs a batch axis and a channel axis");
    axis_ = bottom[0]->shape().axis(own.integer("axis"));
    item_ = item_of(*bottom[0]);
    require(item_.count() > 0, "the bottom, of shape ", bottom[0]->shape(), ", is empty");
    n_ = checked_phm_n(*this, outputs_, item_[0]);
    add_phm_parameters(*this, own, {outputs_, item_.count()}, draw_random());
  }

  void reshape(const Blobs& bottom, const Blobs& top) override {
    const Shape item = item_of(*bottom[0]);
    require(item.count() == item_.count() && item.count(1) == item_.count(1), "a bottom of shape ",
            bottom[0]->shape(), " does not fit weights of shape ", blobs()[1]->shape());
    const Shape items = bottom[0]->shape().slice(0, axis_);
    top[0]->reshape(items.followed_by({outputs_}));
    const auto product = std::make_shared<Convolve>(dense(items.count(), item_.count(), outputs_));
    product->channels_on_axis_1 = axis_ == 1 && bottom[0]->shape().count(2) == 1;
    operation_ = phm_form(product, n_, Shape{outputs_}.followed_by(item_));
  }

 private:
  Shape item_of(const Blob& bottom) const {
    require(bottom.shape().axes() > axis_, "a bottom of shape ", bottom.shape(), " has no axis ",
            axis_);
    return (axis_ == 1 ? bottom.shape_before_flatten() : bottom.shape()).slice(axis_);
  }

  int axis_ = 1;
  Index n_ = 0, outputs_ = 0;
  Shape item_;
};

class PHMConvolutionLayer : public ConvolutionLayer {
 public:
  OperatorPtr lower() const override { return phm_form(operation_, n_, weights_); }

 private:
  void create_weights(const Params& conv, const Shape& weights, Index) override {
    const Index groups = conv.integer("group");
    require_only_rule(*this, "convolution_param");
    n_ = checked_phm_n(*this, weights[0] / groups, weights[1], groups > 1 ? " of each group" : "");
    add_phm_parameters(*this, conv, weights, draw_random());
  }

  Index n_ = 0;
};

REGISTER_LAYER_CLASS(PHM);
REGISTER_LAYER_CLASS(PHMConvolution);

}  // namespace caffe

#endif
