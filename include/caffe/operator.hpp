#pragma once

#include "caffe/recorder.hpp"
#include "caffe/shape.hpp"

namespace caffe {

// A blob as an operator sees it while recording.
struct Port {
  Shape shape;
  float* data;
  float* diff;
  bool wants_gradient = false;  // of a bottom or a parameter

  // The plan changes these only for operators whose traits allow it.
  bool data_channels_last = false, diff_channels_last = false;
  Index data_stride = 0;     // between pixels, if the data is part of a blob with more channels
  Rectifier rectifier = {};  // to apply when writing the data
  Rectifier gate = {};       // to pass the gradient through when writing the diff
  unsigned char* signs = nullptr;  // if set, the rectifier writes these and the gate reads them
  struct Addend {
    const float* values = nullptr;
    bool channels_last = false;
  } data_addend = {}, diff_addend = {};  // to add to what is written, before the rectifier or gate

  Index count() const { return shape.count(); }
  Sites sites() const;
  // For a parameter. It has no data if the gradient is not wanted.
  Accumulator accumulator(Recorder& recorder) const {
    return wants_gradient ? recorder.accumulator(diff) : Accumulator{};
  }

  // The views take the shape's own channels and pixels unless others are given.
  struct Geometry {
    Index channels, pixels;
  };
  Geometry geometry() const { return {shape.size_or_one(1), shape.count(2)}; }
  Input read_data(Geometry geometry) const;
  Input read_diff(Geometry geometry) const;
  Epilogue write_data(Geometry geometry) const;
  Epilogue write_diff(Geometry geometry) const;
  Input read_data() const { return read_data(geometry()); }
  Input read_diff() const { return read_diff(geometry()); }
  Epilogue write_data() const { return write_data(geometry()); }
  Epilogue write_diff() const { return write_diff(geometry()); }
};

struct Ports {
  std::vector<Port> bottom, top, param;
  float* workspace;  // OperatorTraits::workspace floats, kept from forward to backward
  std::vector<float*> more_workspaces = {};
};

struct OperatorTraits {
  // Reaches its bottoms and tops only through Port's views.
  bool any_layout = false;
  // Works on flat arrays in either layout, as long as all its bottoms and tops have the same one.
  bool same_layout = false;
  // Writes whole quads through Port's views and never reads its top's data, so a rectifier
  // or a sum before or after it can be fused in.
  bool absorbs_rectifiers = false;
  // Every top holds the first bottom's data, in the same order.
  bool copies_data = false;
  Index workspace = 0;
  // Steps that write different workspaces can run together, and each is freed on its own.
  std::vector<Index> more_workspaces = {};
  // The top is the plain sum of the bottoms.
  bool adds_bottoms = false;
  // Multiplies each channel by the first parameter, and adds the second if there is one.
  bool scales_channels = false;
  // Multiplies each channel's negative values by the parameter.
  bool leaks_channels = false;
  // The top has the channels of each bottom in turn.
  bool joins_channels = false;
  // Each item's forward pass is its own, and the ports' shapes say how many there are.
  bool by_item = false;
};

// A node of the plan: records the steps of its forward and backward pass, for any device.
class Operator {
 public:
  virtual ~Operator() = default;

  virtual OperatorTraits operator_traits() const { return {}; }
  virtual void forward(Recorder& /*recorder*/, const Ports& /*ports*/) const {}
  // Overwrites the diff of each bottom that wants a gradient, and adds to those of parameters.
  virtual void backward(Recorder& /*recorder*/, const Ports& /*ports*/) const {}
};

using OperatorPtr = std::shared_ptr<const Operator>;

}  // namespace caffe
