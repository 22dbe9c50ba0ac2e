#pragma once

#include "caffe/ops/convolve.hpp"

namespace caffe {

// A quaternion product with w x w* in place of w x. With `unit`, each weight is divided by its norm
// first, and only the vector part of x is passed on.
OperatorPtr rotation_form(const Convolve& product, bool unit);

}  // namespace caffe
