#pragma once

#include <iosfwd>
#include <vector>

#include "caffe/kernel/portable.hpp"

namespace caffe {

class Shape : public std::vector<Index> {
 public:
  static constexpr int kMaxAxes = 32;
  static constexpr Index kMaxCount = Index(1) << 38;

  using std::vector<Index>::vector;
  Shape(std::vector<Index> sizes) : std::vector<Index>(std::move(sizes)) {}

  int axes() const { return static_cast<int>(size()); }

  // The product of the sizes of axes first .. last - 1, as far as they exist.
  Index count(int first = 0, int last = kMaxAxes) const;

  // The size of an axis, or 1 past the last one.
  Index size_or_one(int axis) const { return count(axis, axis + 1); }

  // Resolves a negative axis and refuses one that does not exist.
  int axis(Index index) const;

  // Axes first .. last - 1.
  Shape slice(int first, int last = kMaxAxes) const;
  Shape followed_by(const Shape& rest) const;

  // Refuses negative sizes and shapes beyond the limits.
  void validate() const;
};

std::ostream& operator<<(std::ostream& stream, const Shape& shape);

}  // namespace caffe
