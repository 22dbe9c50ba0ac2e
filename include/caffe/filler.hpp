#pragma once

#include "caffe/layer.hpp"

namespace caffe {

// What the quaternion fillers need to know about a weight blob.
struct QuaternionFans {
  float in, out;
  Index component_stride;
  bool transposed = false;  // the blob is (inputs, outputs)

  // For weights shaped (outputs, channels, kernel...).
  static QuaternionFans of(const Shape& shape);
};

// Draws the values that a FillerParameter describes.
class Filler {
 public:
  Filler(const Params& params, const Shape& shape, QuaternionFans fans,
         std::string_view default_type = "constant");
  Filler(const Params& params, const Shape& shape)
      : Filler(params, shape, QuaternionFans::of(shape)) {}

  bool is_constant() const { return type_ == "constant"; }

  // Records a draw that differs for each position of the cursor.
  void record(Recorder& recorder, const Cursor* cursor, float* values) const;

  // Fills on the host, so a seed gives the same weights whatever the device.
  void fill(Blob& blob, Random random) const;

 private:
  Params params_;
  std::string type_;
  Shape shape_;
  QuaternionFans fans_;
};

// Fills a blob as the filler in `field` says, or else with a constant.
void fill_or(Blob& blob, const Params& params, std::string_view field, float constant,
             Random random);

}  // namespace caffe
