#pragma once

#include <span>

#include "caffe/detail/backend.hpp"

namespace caffe {

// Compiled stages whose slots may lie somewhere else in every run. Threads can share one.
class Relocatable {
 public:
  virtual ~Relocatable() = default;

  // With an address for each slot. A GPU only queues the work, on this stream.
  virtual void launch(std::span<void* const> slots, void* stream) = 0;
  virtual void wait(void* /*stream*/) {}
};

// What a GPU's backend is too.
class StreamingBackend {
 public:
  virtual std::unique_ptr<Relocatable> compile_relocatable(std::vector<Stage> stages) = 0;

 protected:
  ~StreamingBackend() = default;
};

}  // namespace caffe
