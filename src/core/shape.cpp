#include "caffe/shape.hpp"

#include "caffe/error.hpp"

namespace caffe {

Index Shape::count(int first, int last) const {
  Index product = 1;
  for (int a = first; a < min(last, axes()); ++a) product *= (*this)[a];
  return product;
}

int Shape::axis(Index index) const {
  require(index >= -axes() && index < axes(), "shape ", *this, " has no axis ", index);
  return static_cast<int>(index < 0 ? index + axes() : index);
}

Shape Shape::slice(int first, int last) const {
  return Shape(begin() + min(first, axes()), begin() + min(last, axes()));
}

Shape Shape::followed_by(const Shape& rest) const {
  Shape joined = *this;
  joined.insert(joined.end(), rest.begin(), rest.end());
  return joined;
}

void Shape::validate() const {
  require(axes() <= kMaxAxes, "a blob has at most ", kMaxAxes, " axes, not ", axes());
  Index product = 1;
  for (const Index size : *this) {
    require(size >= 0, "shape ", *this, " has a negative size");
    require(size <= kMaxCount / product, "shape ", *this, " is over the limit of 2^38 elements");
    product *= max(size, 1);
  }
}

std::ostream& operator<<(std::ostream& stream, const Shape& shape) {
  stream << '(';
  for (int a = 0; a < shape.axes(); ++a) stream << (a ? ", " : "") << shape[a];
  return stream << ')';
}

}  // namespace caffe
