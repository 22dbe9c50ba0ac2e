#pragma once

#include <string>

#include "caffe/buffer.hpp"
#include "caffe/shape.hpp"

namespace caffe {

enum class ColourOrder { kRgb, kBgr, kUnknown };

// What a blob's channels stand for, as far as the layers before it can tell.
struct Meaning {
  bool quaternions = false;
  ColourOrder colour = ColourOrder::kRgb;
  std::string split_by = {};  // the layer that tore quaternions apart
  Shape unflattened = {};     // the shape before reshapes that changed the channel axis
};

// An array of floats and its gradient.
class Blob {
 public:
  explicit Blob(const Shape& shape = {0}, bool hidden = false);

  const Shape& shape() const { return shape_; }
  Index count() const { return shape_.count(); }
  const Meaning& meaning() const { return meaning_; }
  const BufferPtr& data() const { return data_; }
  const BufferPtr& diff() const { return diff_; }

  // Keeps the buffers if they are large enough and someone may have put values in them.
  void reshape(Shape shape, Meaning meaning = {});
  void reshape_like(const Blob& other) { reshape(other.shape_, other.meaning_); }

  // Keeps the blob out of the plan's hands, for a layer whose top the user fills in.
  void reveal() { data_->reveal(), diff_->reveal(); }

  void share_data(const Blob& owner) { data_ = owner.data_; }
  void share_diff(const Blob& owner) { diff_ = owner.diff_; }

  // Refuses a blob whose channels are not whole quaternions.
  void require_quaternions() const;

  // The shape that a fully connected layer sees: the one before any Flatten.
  const Shape& shape_before_flatten() const;

 private:
  Shape shape_;
  Meaning meaning_;
  BufferPtr data_, diff_;
};

void require_same_items(const Blob& a, const Blob& b);
void require_channels(const Blob& bottom, Index channels);
// Refuses all but (items, channels, height, width).
void require_images(const Shape& shape);
void require_quaternion_channels(const Shape& shape, int axis);

using BlobPtr = std::shared_ptr<Blob>;
using Blobs = std::vector<BlobPtr>;

}  // namespace caffe
