#pragma once

#include "caffe/kernel/matrices.hpp"
#include "caffe/recorder.hpp"

namespace caffe {

// There must be at least one term, and c may not overlap a or b.
void multiply(Recorder& recorder, const BatchedProduct& product);

// Given the gradient of c, writes those of a and b. Either may have no data, and is then left out.
void multiply_back(Recorder& recorder, const BatchedProduct& product,
                   const Matrices<const float>& c_gradient, const Matrices<float>& a_gradient,
                   const Matrices<float>& b_gradient);

// `sizes` is the batch's two axes, the rows and the columns.
void copy_matrices(Recorder& recorder, Array<Index, 4> sizes, const Matrices<const float>& from,
                   const Matrices<float>& to, float scale = 1);

// Matrices that fill `data` one after another, by rows.
Matrices<float> stacked(float* data, Index inner, Index rows, Index columns);

// The same in the order that the device multiplies fastest as a or c. Each row is in one piece.
Matrices<float> suited_to(const Recorder& recorder, float* data, Index outer, Index inner,
                          Index rows, Index columns);

}  // namespace caffe
