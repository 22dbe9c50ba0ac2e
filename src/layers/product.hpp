#pragma once

#include "caffe/filler.hpp"
#include "caffe/ops/convolve.hpp"
#include "ops/rotate.hpp"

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

  void read_product(const Params& params, bool is_quaternion) {
    product_ = params.string("product");
    require(is_quaternion || product_ == "HAMILTON", "product: ", product_,
            " is for QuaternionConvolution, QuaternionDeconvolution and QFC");
  }

  void set_operation(const Convolve& product) {
    operation_ = product_ == "HAMILTON" ? std::make_shared<Convolve>(product)
                                        : rotation_form(product, product_ == "UNIT_ROTATION");
  }

  void create_parameters(const Params& params, const Shape& weights, QuaternionFans fans,
                         std::string_view default_filler, Index biases) {
    // w x w* has w twice. With these fans, qhe and qxavier still give their usual variance.
    if (product_ == "ROTATION") fans.in = sqrtf(3 * fans.in), fans.out = sqrtf(3 * fans.out);
    if (product_ == "UNIT_ROTATION") default_filler = "unitary";
    Blob& blob = add_blob(weights);
    Filler(params.message("weight_filler"), weights, fans, default_filler)
        .fill(blob, draw_random());
    if (!params.flag("bias_term")) return;
    Filler(params.message("bias_filler"), {biases}).fill(add_blob({biases}), draw_random());
  }

  OperatorPtr operation_;

 private:
  std::string product_ = "HAMILTON";
};

}  // namespace caffe
