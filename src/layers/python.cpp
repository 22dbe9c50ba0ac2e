#include "caffe/layer.hpp"

namespace caffe {

// Stands for a layer that is written in Python: it takes part in setting up and reshaping, and
// pycaffe runs its passes between those of the layers around it.
class PythonLayer : public Layer {
 public:
  LayerTraits traits() const override {
    return {.bottoms = {0, Arity::kAny}, .tops = {0, Arity::kAny}, .in_place = true};
  }

  void setup(const Blobs& bottom, const Blobs& top) override {
    for (const Blobs* side : {&bottom, &top}) {
      for (const BlobPtr& blob : *side) blob->reveal();
    }
    create_cursor();
    spec().host.setup(*this, bottom, top);
  }

  // A top that the forward pass has shaped keeps its shape until a bottom's changes.
  void reshape(const Blobs& bottom, const Blobs&) override {
    std::vector<Shape> shapes{{}};
    for (const BlobPtr& blob : bottom) shapes.push_back(blob->shape());
    if (shapes != shapes_) spec().host.reshape();
    shapes_ = shapes;
  }

 private:
  std::vector<Shape> shapes_;
};

using FilterLayer = PythonLayer;
using HDF5DataLayer = PythonLayer;
using HDF5OutputLayer = PythonLayer;
using MemoryDataLayer = PythonLayer;

REGISTER_LAYER_CLASS(Python);
REGISTER_LAYER_CLASS(Filter);
REGISTER_LAYER_CLASS(HDF5Data);
REGISTER_LAYER_CLASS(HDF5Output);
REGISTER_LAYER_CLASS(MemoryData);

}  // namespace caffe
