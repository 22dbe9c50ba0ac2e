#pragma once

#include "caffe/layer.hpp"

namespace caffe {

// A layer whose tops have as many rows as its data give, such as one for each detection. It is
// planned for the most that there can be. The net stops after it, to shape the layers that follow.
class VaryingSizeLayer : public Layer {
 public:
  // Cuts the tops down to the rows that the last forward pass wrote.
  void trim(const Blobs& top) const { shape_tops(top, min(most_rows_, *rows_->read<int>())); }

 protected:
  // For `reshape` to call.
  void reserve_rows(const Blobs& top, Index most) {
    require(most < Index(1) << 31, "it could give ", most,
            " rows, which is over the limit of 2^31");
    shape_tops(top, most_rows_ = most);
  }
  // Where the forward pass says how many rows it has written.
  int* row_count(Recorder& recorder) const { return recorder.use<int>(rows_); }

 private:
  virtual void shape_tops(const Blobs& top, Index rows) const = 0;

  BufferPtr rows_ = make_buffer<int>(1);
  Index most_rows_ = 0;
};

}  // namespace caffe
