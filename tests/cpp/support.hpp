#pragma once

#include <boost/math/quaternion.hpp>
#include <boost/test/unit_test.hpp>
#include <random>

#include "caffe/kernel/quaternion.hpp"

using Exact = boost::math::quaternion<double>;

inline Exact exact(caffe::Quad q) { return Exact(q.lanes[0], q.lanes[1], q.lanes[2], q.lanes[3]); }

inline caffe::Quad rounded(Exact q) {
  return caffe::Quad::repeat(q.R_component_1(), q.R_component_2(), q.R_component_3(),
                             q.R_component_4());
}

inline std::vector<float> normals(std::mt19937& random, long count) {
  std::vector<float> values(count);
  for (float& value : values) value = std::normal_distribution<float>()(random);
  return values;
}
