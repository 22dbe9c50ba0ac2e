// A net as the plan sees it: operators joined by values.
#pragma once

#include "caffe/operator.hpp"

namespace caffe {

// One version of a blob. An in-place layer makes a new value in the same slots.
struct Value {
  Shape shape;
  SlotPtr data, diff;
  bool given = false;        // its data is there before the graph runs
  bool overwritten = false;  // by an in-place layer in the graph
  // If a layer overwrites the data, in the graph or after it: a copy for the backward pass, which
  // is only made if some step reads it.
  SlotPtr saved = {};
  float loss_weight = 0;
  bool refills_diff =
      false;  // with the loss weight, which its in-place layer's backward pass overwrites
  Rectifier rectifier = {}, gate = {};  // see Port
  SlotPtr signs = {};

  bool hidden() const { return data->hidden() && diff->hidden(); }
};

struct Parameter {
  Shape shape;
  SlotPtr data, diff;
  bool learns;
};

struct Node {
  std::string name, place;
  OperatorPtr op;
  std::vector<int> bottom, top;  // indices of values
  std::vector<bool> propagates;  // for each bottom
  std::vector<Parameter> params = {};
  bool runs_forward = true, runs_backward = false;
  std::vector<SlotPtr> workspaces = {};  // the first may be null
  // A value whose data is added to the top's, and one whose diff is added to the bottom's.
  int addend = -1, gradient_addend = -1;

  bool absorbs() const { return op->operator_traits().absorbs_rectifiers && top.size() == 1; }

  // Those whose data its forward pass reads or writes.
  template <class Visit>
  void each_value(Visit visit) const {
    for (const int value : bottom) visit(value);
    for (const int value : top) visit(value);
    if (addend >= 0) visit(addend);
  }

  template <class Op>
  const Op* as() const {
    return dynamic_cast<const Op*>(op.get());
  }
};

// Some channels of a channels-last slot.
struct Part {
  SlotPtr whole;
  Index first_channel, whole_channels;
};

// Consecutive nodes that all run on one group of items, and then on the next.
struct Grouping {
  Index first_node, end_node, groups;
};

// Nodes are in running order, and splits give each value at most one consumer.
struct Graph {
  std::vector<Value> values;
  std::vector<Node> nodes;
  SlotSet channels_last;
  std::unordered_map<const Slot*, Part> parts;  // the slots that lie in others
  std::vector<Grouping> groupings;
  bool any_size = false;        // see Recorder
  bool is_interrupted = false;  // the user may write blobs between its forward and backward pass

  // Whether the backward pass is sure to find the data that the forward pass saw. Only then may a
  // pass change which steps read it.
  bool is_stable(const Value& value) const {
    return value.data->hidden() || !(value.overwritten || is_interrupted);
  }

  // Whether the reader of a copy can have the original in its place.
  bool can_read_instead(const Value& original, const Value& copy) const {
    return copy.diff->hidden() && !original.saved &&
           (copy.data == original.data || (copy.data->hidden() && is_stable(original)));
  }

  // For each value, the node that reads it, or null.
  std::vector<Node*> consumers();
  // Returns whether there were any.
  bool drop_idle_nodes();

  void record_forward(Recorder& recorder) const;
  void record_backward(Recorder& recorder) const;

 private:
  struct ItemGroup;

  Part place_of(const SlotPtr& slot) const;
  void forward(Recorder& recorder, const Node& node, ItemGroup* group = nullptr) const;
  void forward(Recorder& recorder, const Grouping& grouping) const;
  bool is_empty(const Node& node) const;
  Ports ports(Recorder& recorder, const Node& node, bool backward,
              ItemGroup* group = nullptr) const;
};

}  // namespace caffe
