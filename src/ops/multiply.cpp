#include "caffe/kernel/matrices.hpp"

namespace caffe {

struct CopyMatrices {
  CAFFE_KERNEL;
  Index inner;
  float scale;
  Matrices<const float> from;
  Matrices<float> to;

  CAFFE_INLINE void operator()(Index batch, Index row, Index column) const {
    const Index outer = quotient(batch, inner), own = batch - outer * inner;
    *to.at(outer, own, row, column) = *from.at(outer, own, row, column) * scale;
  }
};

}  // namespace caffe

#ifndef CAFFE_DEVICE_CODE

#include "backend/cpu/batched_product.hpp"
#include "caffe/ops/convolve.hpp"
#include "caffe/ops/multiply.hpp"

namespace caffe {
namespace {

// Row r of every matrix comes before row r + 1 of any, like the groups of a convolution's pixel.
Matrices<float> side_by_side(float* data, Index outer, Index inner, Index columns) {
  return {data, inner * columns, columns, outer * inner * columns, 1};
}

// On a GPU the batch becomes the groups of a fully connected layer, with b as its weights. That
// gives it the tensor-core kernels, for the price of copying operands that lie otherwise.
void multiply_as_groups(Recorder& recorder, const BatchedProduct& product) {
  const auto& [outer, inner, rows, columns, terms, a, b, c, scale] = product;
  const Index groups = outer * inner;
  const auto in_groups = [&](const auto& given, Index width) {
    const Matrices<float> wanted = side_by_side(nullptr, product.outer, product.inner, width);
    const bool fits = given.outer_stride == wanted.outer_stride &&
                      (given.inner_stride == wanted.inner_stride || product.inner == 1) &&
                      given.row_stride == wanted.row_stride && given.column_stride == 1;
    float* const data =
        fits ? const_cast<float*>(given.data) : recorder.scratch(product.rows * groups * width);
    return side_by_side(data, product.outer, product.inner, width);
  };
  const Matrices<float> source = in_groups(a, terms), target = in_groups(c, columns);
  const Matrices<float> weights =
      stacked(recorder.scratch(groups * columns * terms), inner, columns, terms);

  if (source.data != a.data) copy_matrices(recorder, {outer, inner, rows, terms}, a, source);
  copy_matrices(recorder, {outer, inner, columns, terms}, b.transposed(), weights, scale);
  Convolve layer = dense(rows, terms, columns);
  layer.shape.groups = groups;
  layer.forward(recorder, {{{{}, source.data, nullptr}},
                           {{{}, target.data, nullptr}},
                           {{{}, weights.data, nullptr}},
                           nullptr});
  if (target.data != c.data)
    copy_matrices(recorder, {outer, inner, rows, columns}, target.readonly(), c);
}

}  // namespace

void multiply(Recorder& recorder, const BatchedProduct& product) {
  if (product.outer * product.inner * product.rows * product.columns == 0) return;
  recorder.backend()->is_gpu() ? multiply_as_groups(recorder, product)
                               : cpu::record_batched_product(recorder, product);
}

void multiply_back(Recorder& recorder, const BatchedProduct& product,
                   const Matrices<const float>& c_gradient, const Matrices<float>& a_gradient,
                   const Matrices<float>& b_gradient) {
  const auto& [outer, inner, rows, columns, terms, a, b, c, scale] = product;
  if (a_gradient.data)
    multiply(recorder,
             {outer, inner, rows, terms, columns, c_gradient, b.transposed(), a_gradient, scale});
  if (b_gradient.data)
    multiply(recorder,
             {outer, inner, terms, columns, rows, a.transposed(), c_gradient, b_gradient, scale});
}

void copy_matrices(Recorder& recorder, Array<Index, 4> sizes, const Matrices<const float>& from,
                   const Matrices<float>& to, float scale) {
  recorder.map(Extent{sizes[0] * sizes[1], sizes[2], sizes[3]},
               CopyMatrices{sizes[1], scale, from, to});
}

Matrices<float> stacked(float* data, Index inner, Index rows, Index columns) {
  return {data, inner * rows * columns, rows * columns, columns, 1};
}

Matrices<float> suited_to(const Recorder& recorder, float* data, Index outer, Index inner,
                          Index rows, Index columns) {
  return recorder.backend()->is_gpu() ? side_by_side(data, outer, inner, columns)
                                      : stacked(data, inner, rows, columns);
}

}  // namespace caffe

#endif
