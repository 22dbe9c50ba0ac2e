#pragma once

#include "caffe/layer.hpp"

namespace caffe {

// A layer at one set of shapes, and its place in the net. It does not change when the layer does.
struct LoweredLayer {
  // A blob. Its data and its diff are variables, which the net numbers.
  struct End {
    Shape shape;
    int data, diff;
  };
  struct Bottom : End {
    bool propagates;
  };
  struct Top : End {
    float loss_weight = 0;
    bool given = false;        // the user or Python fills it in
    bool shares_data = false;  // it is another name for the first bottom's data
    int reader = -1;           // the one layer that has it as a bottom, if any
    bool overwritten = false;  // that layer works in place
    bool gets_gradient = false;
  };
  struct Parameter : End {
    bool learns;
  };

  LayerPtr layer;
  OperatorPtr op;
  std::vector<Bottom> bottom;
  std::vector<Top> top;
  std::vector<Parameter> params;
  bool runs_backward = false;
  bool sizes_vary = false;  // with the data, and the tops' shapes are the largest
  // The layer's own buffers whose contents change between passes.
  std::vector<BufferPtr> state = {};
  // Where a run without graph passes keeps what the backward pass needs.
  std::vector<BufferPtr> workspaces = {}, saved_bottoms = {}, saved_tops = {};
};

using LoweredPtr = std::shared_ptr<const LoweredLayer>;

}  // namespace caffe
