#pragma once

#include <map>
#include <mutex>

#include "runtime/runtime.hpp"

namespace caffe {

struct NetOptions {
  Phase phase;
  bool force_backward;
  BackendPtr backend;
  UInt64 seed;
  bool optimise;
};

// A parameter and the multipliers of its solver settings.
struct Learnable {
  BlobPtr blob;
  float lr_mult, decay_mult;
  int data = -1, diff = -1;  // its variables
};

// Layers joined by named blobs. The description is already filtered by phase and has its splits.
class Net {
 public:
  struct Wiring {
    std::vector<int> bottom, top;  // indices of blobs
    std::vector<float> loss_weights;
    std::vector<int> learnables;  // for each of the layer's blobs
    std::vector<bool> propagates = {};
    bool needs_backward = false;
    bool sizes_vary = false;  // those of its tops, with the data
  };

  enum class Side { kData, kDiff };

  Net(std::vector<LayerSpec> specs, NetOptions options);

  const std::vector<LayerPtr>& layers() const { return layers_; }
  const std::vector<Wiring>& wiring() const { return wiring_; }
  const Blobs& blobs() const { return blobs_; }
  const std::vector<std::string>& blob_names() const { return blob_names_; }
  // The blobs that nothing consumes, in alphabetical order.
  const std::vector<int>& outputs() const { return outputs_; }
  // Shared parameters appear once.
  const std::vector<Learnable>& learnables() const { return learnables_; }
  const BackendPtr& backend() const { return options_.backend; }
  Runtime& runtime() { return runtime_; }

  // Passes any change of shape on through all the layers.
  void reshape() { reshape(0, int(layers_.size()) - 1); }
  void reshape_blob(int blob, const Shape& shape);
  // To the user, a layer that reads a Split's top reads its bottom.
  void reshape_splits_before(int first, int last);

  // The forward pass shapes its layers, and the backward pass takes them as they are.
  void forward(int first, int last);
  void backward(int first, int last, bool learns);

  // Runs forward passes, and returns the sum of each element of each output.
  std::vector<float> sum_outputs(Index passes, bool continues);

  void clear_gradients();
  // Takes back so many passes of each layer's place in its data and its random numbers.
  void rewind(Index passes);

  // Makes a blob's buffer readable and writable from outside, until the next pass.
  void expose(int blob, Side side) { runtime_.variables().expose(variable(blob, side)); }
  // Says that the blob will be looked at after the next pass.
  void expect(int blob, Side side) { runtime_.variables()[variable(blob, side)].wanted = true; }

  // Makes one of a layer's parameters use the weights of another net's.
  void share_weights(int layer, int index, const Blob& owner);

  // Hold this while using the net from outside.
  std::mutex& mutex() { return mutex_; }

 private:
  // A layer at the shapes that it has had, for as long as a plan uses them.
  struct Lowerings {
    LoweredLayer pattern;  // without shapes, operator or buffers
    std::vector<std::weak_ptr<const LoweredLayer>> known = {};
  };

  struct SharedParameter {
    int learnable;
    Params spec;
  };

  void add_layer(LayerSpec spec, std::map<std::string, int>& available);
  void connect(const Layer& layer, Wiring& wiring, std::map<std::string, int>& available);
  void register_parameters(const Layer& layer, Wiring& wiring);
  void find_backward_layers();
  void link_layers();
  void number_variables();

  int variable(int blob, Side side) const { return variables_[blob][int(side)]; }
  Blobs select(const std::vector<int>& indices) const;
  // The first of the layer's blobs whose shape differs from that in `lowered`, or -1.
  int misfit(int layer, const LoweredLayer& lowered) const;
  void reshape(int first, int last);
  void reshape_layer(int layer);
  void trim_tops(int layer);
  LoweredPtr lower(int layer);

  NetOptions options_;
  std::vector<LayerPtr> layers_;
  std::vector<Wiring> wiring_;
  std::vector<Lowerings> lowerings_;
  Blobs blobs_;
  std::vector<std::string> blob_names_;
  std::map<std::string, int> blob_indices_;
  std::vector<Array<int, 2>> variables_;  // of each blob's sides
  std::vector<int> splits_;               // for each blob, the Split that makes it, or -1
  std::vector<int> outputs_;
  std::vector<Learnable> learnables_;
  std::map<std::string, SharedParameter> shared_;
  StoragePtr output_sums_ = std::make_shared<Storage>();
  int output_sums_variable_ = -1;
  Runtime runtime_;
  std::mutex mutex_;
};

}  // namespace caffe
