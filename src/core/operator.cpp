#include "caffe/operator.hpp"

namespace caffe {
namespace {

Tensor<float> view(float* values, Port::Geometry geometry, bool channels_last, Index stride = 0) {
  const auto [channels, pixels] = geometry;
  if (stride) return {values, channels, stride * pixels, 1, stride};
  if (channels_last || pixels == 1 || channels == 1)
    return {values, channels, channels * pixels, 1, channels};
  return {values, channels, channels * pixels, pixels, 1};
}

Signs view(unsigned char* signs, Port::Geometry geometry) {
  const Index padded = round_up(geometry.channels, 4);
  return signs ? Signs{signs, geometry.channels, padded * geometry.pixels, 1, padded} : Signs{};
}

Input view(Port::Addend addend, Port::Geometry geometry) {
  if (!addend.values) return {};
  return view(const_cast<float*>(addend.values), geometry, addend.channels_last).readonly();
}

}  // namespace

Sites Port::sites() const {
  return {shape.size_or_one(0), shape.size_or_one(2), shape.count(3), shape.size_or_one(1)};
}

Input Port::read_data(Geometry geometry) const {
  return view(data, geometry, data_channels_last, data_stride).readonly();
}

Input Port::read_diff(Geometry geometry) const {
  return view(diff, geometry, diff_channels_last).readonly();
}

Epilogue Port::write_data(Geometry geometry) const {
  return {view(data, geometry, data_channels_last, data_stride),
          rectifier,
          view(signs, geometry),
          {},
          {},
          view(data_addend, geometry)};
}

Epilogue Port::write_diff(Geometry geometry) const {
  const bool reads_data = gate.kind != Rectifier::kNone && !signs;
  return {view(diff, geometry, diff_channels_last),
          gate,
          {},
          reads_data ? read_data(geometry) : Input{},
          view(signs, geometry).readonly(),
          view(diff_addend, geometry)};
}

}  // namespace caffe
