#pragma once

#include <map>
#include <mutex>

#include "runtime/executor.hpp"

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
  };

  Net(std::vector<LayerSpec> specs, NetOptions options);

  const std::vector<LayerPtr>& layers() const { return layers_; }
  const std::vector<Wiring>& wiring() const { return wiring_; }
  const Blobs& blobs() const { return blobs_; }
  const std::vector<std::string>& blob_names() const { return blob_names_; }
  // The blobs that nothing consumes, in alphabetical order.
  const std::vector<int>& outputs() const { return outputs_; }
  // Shared parameters appear once.
  const std::vector<Learnable>& learnables() const { return learnables_; }
  Faults& faults() { return executor_.faults(); }
  const BackendPtr& backend() const { return options_.backend; }

  // Passes on any change of shape, and returns the executor ready to run so many layers. The later
  // ones may have to wait for shapes that a Python layer has yet to give.
  Executor& executor(int layers = Arity::kAny);

  void forward(int first, int last);
  void backward(int first, int last);

  // Runs forward passes, and returns the mean of each element of each output.
  std::vector<float> evaluate(Index passes);

  void clear_gradients();
  // Takes back so many passes of each layer's place in its data and its random numbers.
  void rewind(Index passes);

  // Makes a blob's data or diff readable and writable from outside.
  void reveal(const BufferPtr& buffer) { executor_.reveal({buffer}); }

  // Makes layer `layer` use the weights of another net's layer.
  void share_weights(int layer, const Layer& owner);

  // Hold this while using the net from outside.
  std::mutex& mutex() { return mutex_; }

 private:
  void add_layer(LayerSpec spec, std::map<std::string, int>& available);
  void connect(const Layer& layer, Wiring& wiring, std::map<std::string, int>& available);
  void register_parameters(const Layer& layer, Wiring& wiring);
  void find_backward_layers();
  Blobs select(const std::vector<int>& indices) const;
  void reshape(int layers);
  Graph build_graph(int layers);

  struct SharedParameter {
    int learnable;
    Params spec;
  };

  NetOptions options_;
  std::vector<LayerPtr> layers_;
  std::vector<Wiring> wiring_;
  Blobs blobs_;
  std::vector<std::string> blob_names_;
  std::map<std::string, int> blob_indices_;
  std::vector<int> outputs_;
  std::vector<Learnable> learnables_;
  std::map<std::string, SharedParameter> shared_;
  std::vector<Shape> planned_shapes_;  // of the blobs
  int planned_layers_ = 0;
  std::map<std::pair<int, int>, BufferPtr> private_buffers_;
  BufferPtr output_sums_;
  Executor executor_;
  std::mutex mutex_;
};

}  // namespace caffe
