#include "caffe/layer.hpp"
#include "caffe/ops/multiply.hpp"

namespace caffe {

// Multiplies the matrices on the last two axes of its bottoms, pair by pair.
class MatMulLayer : public Layer {
 public:
  LayerTraits traits() const override { return {.bottoms = {2, 2}}; }

  void reshape(const Blobs& bottom, const Blobs& top) override {
    const Shape &a = bottom[0]->shape(), &b = bottom[1]->shape();
    const int axis = a.axes() - 2;
    require(axis >= 0 && b.axes() == a.axes() && a.slice(0, axis) == b.slice(0, axis) &&
                a.count(axis) > 0 && b.count(axis) > 0,
            "the bottoms, of shapes ", a, " and ", b,
            ", must each end in a matrix that is not empty, and agree before it");
    rows_ = a[axis + is_transposed(0)], terms_ = a[axis + !is_transposed(0)];
    columns_ = b[axis + !is_transposed(1)], batch_ = a.count(0, axis);
    require(terms_ == b[axis + is_transposed(1)], "the first factor has ", terms_,
            " columns, but the second has ", b[axis + is_transposed(1)], " rows");
    top[0]->reshape(a.slice(0, axis).followed_by({rows_, columns_}));
  }

  void forward(Recorder& recorder, const Ports& ports) const override {
    multiply(recorder, product(ports));
  }

  void backward(Recorder& recorder, const Ports& ports) const override {
    const auto gradient = [&](int i) {
      return factor(ports, i, ports.bottom[i].wants_gradient ? ports.bottom[i].diff : nullptr);
    };
    multiply_back(recorder, product(ports),
                  stacked(ports.top[0].diff, 1, rows_, columns_).readonly(), gradient(0),
                  gradient(1));
  }

 private:
  bool is_transposed(int i) const {
    return params().message("mat_mul_param").flag(i == 0 ? "transpose_a" : "transpose_b");
  }

  Matrices<float> factor(const Ports& ports, int i, float* values) const {
    const Shape& shape = ports.bottom[i].shape;
    const Matrices<float> stored = stacked(values, 1, shape.end()[-2], shape.back());
    return is_transposed(i) ? stored.transposed() : stored;
  }

  BatchedProduct product(const Ports& ports) const {
    const auto data = [&](int i) { return factor(ports, i, ports.bottom[i].data).readonly(); };
    return {batch_, 1,       rows_,   columns_,
            terms_, data(0), data(1), stacked(ports.top[0].data, 1, rows_, columns_)};
  }

  Index batch_ = 0, rows_ = 0, columns_ = 0, terms_ = 0;
};

REGISTER_LAYER_CLASS(MatMul);

}  // namespace caffe
