// caffe._core. The GIL is released before any net is locked, because a net that is running may
// call back into Python for data, kernels or the shapes of a Python layer.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/function.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include "net/net.hpp"

namespace nb = nanobind;
using namespace nb::literals;

namespace caffe {

template <class Action>
auto locked(Net& net, Action action) {
  const nb::gil_scoped_release release;
  const std::lock_guard lock(net.mutex());
  return action();
}

// A blob, and the net that has to be told when someone looks at it. A Python layer's own handles
// have no net: their blobs are never hidden, and the net may be busy calling the layer.
struct BlobHandle {
  BlobPtr blob;
  BackendPtr backend;
  std::shared_ptr<Net> net = {};
  int index = -1;  // among the net's blobs, unless it is a parameter
};

std::vector<BlobHandle> handles(const Blobs& blobs, const BlobHandle& like);

void bind_descriptions(nb::module_& m);
void bind_blob(nb::module_& m);
void bind_net(nb::module_& m);
void bind_function(nb::module_& m);

}  // namespace caffe
