// For the layers that have a PHM product. They take its n and rule_filler from phm_param.
#pragma once

#include "caffe/layer.hpp"

namespace caffe {

// Builds a real product's weights, of shape `matrix`, from a rule A and weights S.
OperatorPtr phm_form(OperatorPtr product, Index n, Shape matrix);

// Adds A, S and the bias. `own` has the last two's settings.
void add_phm_parameters(Layer& layer, const Params& own, const Shape& weights, Random random);

Index checked_phm_n(const Layer& layer, Index outputs, Index channels,
                    std::string_view within = "");

// Refuses the fields of phm_param that the layer takes from the message `home`.
void require_only_rule(const Layer& layer, std::string_view home);

}  // namespace caffe
