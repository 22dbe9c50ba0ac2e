#pragma once

#include "caffe/device/window.hpp"
#include "caffe/operator.hpp"

namespace caffe {

// Pooling over height and width. A second top, if any, gets the pixel index of each maximum.
class Pool : public Operator {
 public:
  enum class Method { kAverage, kMax, kLargestQuaternion };

  Pool(Method method, Axis rows, Axis columns, Index planes)
      : method(method), rows(rows), columns(columns), planes(planes) {}

  OperatorTraits operator_traits() const override;
  void forward(Recorder& recorder, const Ports& ports) const override;
  void backward(Recorder& recorder, const Ports& ports) const override;

  Method method;
  Axis rows, columns;
  Index planes;  // items x channels
};

}  // namespace caffe
