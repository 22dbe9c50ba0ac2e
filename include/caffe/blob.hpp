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

// The data or the diff of a blob, which several blobs may share.
class Storage {
 public:
  // A buffer that is too small is replaced by one that starts with its values.
  const BufferPtr& at_least(Index bytes);
  void release() { buffer_ = std::make_shared<Buffer>(0); }
  void replace(BufferPtr buffer) { buffer_ = std::move(buffer); }

  bool pinned = false;  // the plan may not hide it

 private:
  BufferPtr buffer_ = std::make_shared<Buffer>(0);
};

using StoragePtr = std::shared_ptr<Storage>;

// An array of floats and its gradient.
class Blob {
 public:
  explicit Blob(const Shape& shape) { reshape(shape); }
  Blob() = default;

  const Shape& shape() const { return shape_; }
  Index count() const { return shape_.count(); }
  const Meaning& meaning() const { return meaning_; }
  // False until someone calls reshape.
  bool is_shaped() const { return is_shaped_; }
  const BufferPtr& data() const { return data_->at_least(4 * count()); }
  const BufferPtr& diff() const { return diff_->at_least(4 * count()); }
  const StoragePtr& data_storage() const { return data_; }
  const StoragePtr& diff_storage() const { return diff_; }

  // Keeps the buffers if they are large enough.
  void reshape(Shape shape, Meaning meaning = {});
  void reshape_like(const Blob& other) { reshape(other.shape_, other.meaning_); }

  // Keeps the blob out of the plan's hands, for a layer whose top the user fills in.
  void reveal() { data_->pinned = diff_->pinned = true; }

  void share_data(const Blob& owner) { owner.data_->pinned |= data_->pinned, data_ = owner.data_; }
  void share_diff(const Blob& owner) { diff_ = owner.diff_; }

  // Refuses a blob whose channels are not whole quaternions.
  void require_quaternions() const;

  // The shape that a fully connected layer sees: the one before any Flatten.
  const Shape& shape_before_flatten() const;

 private:
  Shape shape_{0};
  bool is_shaped_ = false;
  Meaning meaning_;
  StoragePtr data_ = std::make_shared<Storage>(), diff_ = std::make_shared<Storage>();
};

void require_same_items(const Blob& a, const Blob& b);
void require_channels(const Blob& bottom, Index channels);
// Refuses all but (items, channels, height, width).
void require_images(const Shape& shape);
void require_quaternion_channels(const Shape& shape, int axis);

using BlobPtr = std::shared_ptr<Blob>;
using Blobs = std::vector<BlobPtr>;

}  // namespace caffe
