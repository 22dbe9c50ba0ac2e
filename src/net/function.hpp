#pragma once

#include "net/net.hpp"
#include "runtime/borrowing.hpp"

namespace caffe {

// How a caller keeps one of a net's inputs, outputs or parameters.
struct Argument {
  int index;             // among the net's blobs, or its learnables
  Index components = 1;  // the channels come in a block for each component of the numbers
  int axis = 1;          // of the channels; -1 is the last
  bool channels_last = false;
  bool apart = false;  // the four blocks of quaternion weights are separate arrays
  bool conjugated = false;
  bool transposed = false;  // a matrix of weights has a row for each input
  bool wants_gradient = false;

  int arrays() const { return apart ? 4 : 1; }
};

// A net at one set of shapes, as a function of arrays that its caller owns, weights included. It
// keeps nothing from a call, so any number may be under way or await their backward pass.
//
// The arrays are numbered: those of the inputs, the parameters and the outputs, then the gradient
// of each of these in the same order, then one for the layers' state. That starts as zeros, but for
// the seeds of those that draw random numbers.
class Function {
 public:
  struct Signature {
    std::vector<Argument> inputs, parameters, outputs;
    std::vector<Shape> shapes;  // of the inputs
    bool any_size = false;      // see Recorder
  };

  // The net must have force_backward, and its mutex must be held. Its own weights are dropped.
  Function(Net& net, const Signature& signature);

  const std::vector<Shape>& output_shapes() const { return output_shapes_; }
  int arrays() const { return 2 * values_ + 1; }
  Index state_bytes() const { return state_bytes_; }
  const std::vector<Index>& seed_offsets() const { return seed_offsets_; }
  Index tape_bytes() const { return activations_.bytes; }

  // Without any gradient to find, there is no backward pass.
  bool has_backward() const { return passes_[1] != nullptr; }
  BorrowingProgram& pass(bool backward) const;
  std::vector<Kernel> kernels() const;
  void run(bool backward, const BorrowingProgram::Loan& loan);

 private:
  class Boundary;

  std::vector<LoweredPtr> lower(Net& net, const Signature& signature);
  static SlotSet fetch_inputs_again(Graph graph, Recorder& recorder);
  void lend_state(const LoweredLayer& layer);
  void lend_parameters(const Net& net, const Signature& signature, Graph& graph);
  void move_parameters(Recorder& recorder, bool backward) const;
  Recording with_lent_state(Recording recording) const;

  struct Weights {
    Argument argument;
    int first_array;
    Parameter own;
  };

  int values_ = 0;
  std::vector<Shape> output_shapes_;
  std::vector<Weights> weights_;
  std::map<BufferPtr, Index> state_offsets_;
  std::vector<Index> seed_offsets_;
  Index state_bytes_ = 0;
  Faults faults_;
  Activations activations_;
  std::unique_ptr<BorrowingProgram> passes_[2];
};

}  // namespace caffe
