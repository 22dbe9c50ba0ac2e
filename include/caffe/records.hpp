#pragma once

#include <functional>

#include "caffe/blob.hpp"

namespace caffe {

// Labelled images, or any arrays. Python opens the files; a Data layer makes the batches.
struct Records {
  // A record's index, and a random number for a reader that has to crop it.
  using Picks = std::vector<std::pair<Index, UInt64>>;
  // Writes the pixels and labels of the picks. It may start on those that will be asked for next.
  using Reader =
      std::function<void(const Picks& picks, const Picks& next, void* pixels, float* labels)>;

  Index count;
  Shape shape;  // of the first array; an image has channels, height and width
  bool floats;  // otherwise bytes
  ColourOrder colour;
  Reader read;
  // Set when all records are in memory, where any number of nets can share them.
  BufferPtr pixels = {}, labels = {};
  // Set when the records may differ in shape, which only batches of one allow.
  std::function<std::vector<Index>(Index)> shape_of = {};

  // Training shuffles these unless told not to, since in order each batch would have one class.
  bool sorted_by_class = false;

  // The shapes of a record's other arrays, which lie together in `labels`.
  std::vector<Shape> others = {Shape{}};
  float white = 255;  // or 0, if these are no pictures

  void make_resident();
  Index label_floats() const;
  Index bytes_of(const Shape& record) const { return record.count() * (floats ? 4 : 1); }
};

}  // namespace caffe
