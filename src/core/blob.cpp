#include "caffe/blob.hpp"

#include <cstring>

#include "caffe/error.hpp"

namespace caffe {

const BufferPtr& Storage::at_least(Index bytes) {
  if (buffer_->bytes() >= bytes) return buffer_;
  BufferPtr larger = std::make_shared<Buffer>(bytes);
  // A blob that shares these values may still have an earlier, larger shape.
  if (buffer_->is_allocated())
    std::memcpy(larger->write(), buffer_->read(), size_t(buffer_->bytes()));
  return buffer_ = std::move(larger);
}

void Blob::reshape(Shape shape, Meaning meaning) {
  shape.validate();
  const bool shrinks = shape.count() < count();
  shape_ = std::move(shape);
  meaning_ = std::move(meaning);
  is_shaped_ = true;
  for (Storage* storage : {data_.get(), diff_.get()}) {
    const BufferPtr& buffer = storage->at_least(0);
    // Otherwise a size that could never be allocated would stay.
    if (shrinks && !buffer->is_allocated()) storage->release();
    if (buffer->is_allocated() && buffer->bytes() < 4 * count())
      storage->replace(std::make_shared<Buffer>(4 * count()));
  }
}

void require_same_items(const Blob& a, const Blob& b) {
  require(a.shape().size_or_one(0) == b.shape().size_or_one(0) && a.count() == b.count(),
          "the bottoms, of shapes ", a.shape(), " and ", b.shape(),
          ", must have the same items and size");
}

void require_channels(const Blob& bottom, Index channels) {
  require(bottom.shape().size_or_one(1) == channels, "a bottom of shape ", bottom.shape(),
          " does not have the layer's ", channels, " channels");
}

void require_images(const Shape& shape) {
  require(shape.axes() == 4 && shape.count(2) > 0,
          "the bottom must be (items, channels, height, width), not ", shape);
}

void require_quaternion_channels(const Shape& shape, int axis) {
  const Index channels = shape.size_or_one(axis);
  require(channels % 4 == 0, "the bottom, of shape ", shape, ", has ", channels,
          channels == 1 ? " channel" : " channels",
          ", but a quaternion layer needs a multiple of 4. A ToQuaternion layer turns a grey or "
          "colour image into quaternions");
}

void Blob::require_quaternions() const {
  require(meaning_.split_by.empty(), "layer \"", meaning_.split_by,
          "\" splits the quaternions that reach this layer. Keep each one's four components "
          "together on the channel axis");
  require_quaternion_channels(shape_, 1);
}

const Shape& Blob::shape_before_flatten() const {
  const Shape& before = meaning_.unflattened;
  const bool flattened = before.axes() > 2 && shape_.count(2) == 1 && shape_.axes() >= 2;
  return flattened && before[0] == shape_[0] ? before : shape_;
}

}  // namespace caffe
