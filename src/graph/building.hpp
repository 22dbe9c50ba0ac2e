#pragma once

#include <span>

#include "graph/graph.hpp"
#include "graph/lowered.hpp"

namespace caffe {

// What will be run on a graph.
enum class Purpose {
  kLiteral,    // each layer by itself, on the blobs' own memory
  kPasses,     // forward and backward passes, between which the user may write blobs
  kIteration,  // both at once
  kInference,  // only forward
};

struct GraphOptions {
  Purpose purpose;
  bool learns = true;     // otherwise the backward pass leaves the parameters' gradients alone
  bool any_size = false;  // see Recorder

  bool operator==(const GraphOptions&) const = default;
};

// The graph of some consecutive layers. Their blobs are hidden, but for the `visible` variables.
Graph build_graph(std::span<const LoweredPtr> layers, const std::unordered_set<int>& visible,
                  GraphOptions options);

}  // namespace caffe
