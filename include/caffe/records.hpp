#pragma once

#include <functional>

#include "caffe/blob.hpp"

namespace caffe {

// Labelled images of one shape. Python opens the files; a Data layer makes the batches.
struct Records {
  // Writes the pixels and labels of the records with the given indices.
  using Reader =
      std::function<void(const std::vector<Index>& indices, void* pixels, float* labels)>;

  Index count;
  Shape shape;  // channels, height, width
  bool floats;  // otherwise bytes
  ColourOrder colour;
  Reader read;
  // Set when all records are in memory, where any number of nets can share them.
  BufferPtr pixels = {}, labels = {};

  void make_resident();
  Index record_bytes() const { return shape.count() * (floats ? 4 : 1); }
};

}  // namespace caffe
