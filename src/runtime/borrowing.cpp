#include "runtime/borrowing.hpp"

#include "backend/cpu/thread_pool.hpp"

namespace caffe {

BorrowingProgram::BorrowingProgram(Recording recording, const Activations& activations,
                                   BackendPtr backend)
    : backend_(std::move(backend)),
      program_(std::move(recording), *backend_, {.activations = &activations}),
      executable_(compile_relocatable(backend_, program_.body.stages)),
      own_addresses_(program_.slots.size()) {
  for (const auto [slot, writes] : program_.body.uses) {
    const BufferPtr& buffer = program_.slots[slot]->buffer;
    if (!buffer) continue;
    own_addresses_[slot] = buffer->address(backend_);
    buffer->acquire(backend_, false);
    if (writes) changed_.push_back(buffer.get());
  }
}

std::vector<int> BorrowingProgram::arguments(bool written) const {
  std::vector<int> numbers;
  for (const auto [slot, writes] : program_.body.uses) {
    const int variable = program_.slots[slot]->variable;
    if (variable >= 0 && (writes || !written)) numbers.push_back(variable);
  }
  return numbers;
}

void BorrowingProgram::run(const Loan& loan, Faults& faults) {
  thread_local Block host_scratch;
  void* const scratch =
      backend_->is_gpu() ? loan.scratch : host_scratch.reserve(*backend_, program_.arena_bytes);
  std::vector<void*> addresses = own_addresses_;
  for (size_t slot = 0; slot < addresses.size(); ++slot) {
    const auto [region, offset] = program_.places[slot];
    const int variable = program_.slots[slot]->variable;
    if (variable >= 0) addresses[slot] = loan.arguments[variable];
    if (region == Program::Place::kBuffer) continue;
    void* const start = region == Program::Place::kArena ? scratch : loan.tape;
    addresses[slot] = static_cast<std::byte*>(start) + offset;
  }

  const cpu::OpenMpScope team;
  if (changed_.empty()) return executable_->launch(addresses, loan.stream);
  const std::lock_guard lock(changing_);
  for (Buffer* buffer : changed_) buffer->acquire(backend_, true);
  executable_->launch(addresses, loan.stream);
  executable_->wait(loan.stream);
  for (Buffer* buffer : changed_) buffer->finish_writing();
  if (faults.has_checks()) faults.raise_if_reported();
}

}  // namespace caffe
