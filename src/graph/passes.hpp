// The passes that rewrite the graph. None changes a slot that is not hidden. Each returns whether
// it found anything to do.
#pragma once

#include "graph/graph.hpp"

namespace caffe {

// Null for a deconvolution, several bottoms or an unusual channel axis, which the passes leave
// alone.
const class Convolve* plain_convolution(const Node* node);

// What an in-place layer reads gets slots of its own, so that each is written once.
bool separate_versions(Graph& graph);

// A convolution after ToQuaternion reads the image itself and skips the zero components.
bool skip_zero_components(Graph& graph, const Backend& backend);

// A fully connected layer after Flatten reads the blob before it, in whatever layout that has.
bool skip_flatten(Graph& graph);

// Average pooling after a convolution becomes a box filter before a strided convolution.
bool commute_average_pooling(Graph& graph);

// A Scale after a BatchNorm becomes part of it.
bool fuse_scales(Graph& graph);

// Where nothing runs backward, a convolution applies the stored statistics and the PReLU after it.
bool fold_for_inference(Graph& graph);

// The kernel that produces the later of two summands adds the other.
bool fuse_sums(Graph& graph);

// The same for the two gradients that a Split would add.
bool fuse_gradient_sums(Graph& graph);

// A rectifier runs inside the kernel that produces its input, and its gradient inside the kernel
// that produces the gradient of its output.
bool fuse_rectifiers(Graph& graph);

// The tops of Split, Flatten and Reshape use their bottom's memory.
bool share_copies(Graph& graph);

// A slot becomes channels-last if every operator that touches it can take that.
bool choose_layouts(Graph& graph);

// The rest are for the CPU, where nothing runs backward.

// Max pooling does not note where its maxima were.
bool forget_winners(Graph& graph, const Backend& backend);

// What a Concat would copy is written into its top to begin with.
bool join_in_place(Graph& graph, const Backend& backend);

// A batch that is too large for the caches passes through a run of layers a few items at a time.
bool group_items(Graph& graph, const Backend& backend);

// Runs them all, and returns the names of those that changed the graph.
std::vector<std::string> optimise(Graph& graph, const Backend& backend);

}  // namespace caffe
