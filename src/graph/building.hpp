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
  kGradients,  // both, for the gradients of blobs and not of parameters
};

// The graph of some consecutive layers. Their blobs are hidden, but for the `visible` variables.
Graph build_graph(std::span<const LoweredPtr> layers, const std::unordered_set<int>& visible,
                  Purpose purpose);

}  // namespace caffe
