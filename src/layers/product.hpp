#pragma once

#include "caffe/filler.hpp"
#include "caffe/ops/convolve.hpp"

namespace caffe {

// What convolutions and fully connected layers share: weights, a bias and a Convolve.
class ProductLayer : public Layer {
 public:
  OperatorPtr lower() const override { return operation_; }

 protected:
  static Index num_output(const Params& params) {
    require(params.integer("num_output") > 0, "num_output is missing or zero");
    return params.integer("num_output");
  }

  void create_parameters(const Params& params, const Shape& weights, QuaternionFans fans,
                         std::string_view default_filler, Index biases) {
    Blob& blob = add_blob(weights);
    Filler(params.message("weight_filler"), weights, fans, default_filler)
        .fill(blob, draw_random());
    if (!params.flag("bias_term")) return;
    Filler(params.message("bias_filler"), {biases}).fill(add_blob({biases}), draw_random());
  }

  OperatorPtr operation_;
};

}  // namespace caffe
