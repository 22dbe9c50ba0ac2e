#pragma once

#include "runtime/plan.hpp"
#include "runtime/relocation.hpp"

namespace caffe {

// A program that runs on memory which its caller lends for one run: the arguments, which are its
// slots' variables, and the tape of activations. So each call has a frame of its own.
class BorrowingProgram {
 public:
  struct Loan {
    std::span<void* const> arguments;
    void* tape;
    void* scratch;  // a CPU has its own, for each thread
    void* stream;
  };

  BorrowingProgram(Recording recording, const Activations& activations, BackendPtr backend);

  const Program& program() const { return program_; }
  // The numbers of the arguments that it reads or writes, or only of those that it writes.
  std::vector<int> arguments(bool written) const;

  void run(const Loan& loan, Faults& faults);

 private:
  const BackendPtr backend_;
  const Program program_;
  std::unique_ptr<Relocatable> executable_;
  std::vector<void*> own_addresses_;  // for each slot with a buffer
  std::vector<Buffer*> changed_;      // the buffers that it writes, such as the word for faults
  std::mutex changing_;
};

}  // namespace caffe
