// A net as the plan sees it: operators joined by values.
#pragma once

#include "caffe/operator.hpp"

namespace caffe {

// One version of a blob. An in-place layer makes a new value on the same buffers.
struct Value {
  Shape shape;
  BufferPtr data, diff;
  // Set if an in-place layer overwrites the data: a copy for the backward pass, which is only
  // made if some step reads it.
  BufferPtr saved = {};
  float loss_weight = 0;
  Rectifier rectifier = {}, gate = {};  // see Port
  BufferPtr signs = {};

  bool hidden() const { return data->hidden() && diff->hidden(); }
};

struct Parameter {
  Shape shape;
  BufferPtr data, diff;
  bool learns;
};

struct Node {
  std::string name, place;
  OperatorPtr op;
  std::vector<int> bottom, top;  // indices of values
  std::vector<bool> propagates;  // for each bottom
  std::vector<Parameter> params = {};
  bool runs_forward = true, runs_backward = false;
  std::vector<BufferPtr> workspaces = {};  // the first may be null
  // A value whose data is added to the top's, and one whose diff is added to the bottom's.
  int addend = -1, gradient_addend = -1;

  bool absorbs() const { return op->operator_traits().absorbs_rectifiers && top.size() == 1; }

  template <class Op>
  const Op* as() const {
    return dynamic_cast<const Op*>(op.get());
  }
};

// Nodes are in running order, and splits give each value at most one consumer.
struct Graph {
  std::vector<Value> values;
  std::vector<Node> nodes;
  BufferSet channels_last;

  // For each value, the node that reads it, or null.
  std::vector<Node*> consumers();
  // Returns whether there were any.
  bool drop_idle_nodes();

  void record_forward(Recorder& recorder, const Node& node) const;
  void record_backward(Recorder& recorder, const Node& node) const;

 private:
  bool is_empty(const Node& node) const;
  Ports ports(Recorder& recorder, const Node& node, bool backward) const;
};

}  // namespace caffe
