#include "runtime/frame.hpp"

#include <algorithm>
#include <chrono>
#include <utility>

#include "caffe/error.hpp"
#include "caffe/kernel/random.hpp"

namespace caffe {
namespace {

// The device's stages, cut where the host has a step. On a GPU each piece is a CUDA graph.
class CutExecutable final : public Executable {
 public:
  CutExecutable(std::vector<Stage> stages, Backend& backend, bool runs_host_steps) {
    std::vector<Stage> uncut;
    const auto cut = [&] {
      if (uncut.empty()) return;
      const std::shared_ptr<Executable> piece = backend.compile(std::exchange(uncut, {}));
      actions_.push_back([piece] { piece->launch(1); });
    };
    for (Stage& stage : stages) {
      for (const Step& step : stage) {
        if (!step.on_host || !runs_host_steps) continue;
        cut();
        actions_.push_back(
            std::bind_front(step.on_host, static_cast<float*>(step.address(step.accesses[0]))));
      }
      std::erase_if(stage, [](const Step& step) { return bool(step.on_host); });
      if (!stage.empty()) uncut.push_back(std::move(stage));
    }
    cut();
  }

  void launch(Index times) override {
    for (Index run = 0; run < times; ++run) {
      for (const auto& action : actions_) action();
    }
  }

 private:
  std::vector<std::function<void()>> actions_;
};

std::unique_ptr<Executable> compile(std::vector<Stage> stages, Backend& backend,
                                    bool runs_host_steps) {
  for (const Stage& stage : stages) {
    if (std::ranges::any_of(stage, [](const Step& step) { return bool(step.on_host); }))
      return std::make_unique<CutExecutable>(std::move(stages), backend, runs_host_steps);
  }
  return backend.compile(std::move(stages));
}

}  // namespace

void* Block::reserve(Backend& backend, Index bytes) {
  if (bytes > bytes_) {
    memory_ = nullptr, bytes_ = 0;
    memory_ = backend.allocate_scratch(bytes);
    bytes_ = bytes;
  }
  return memory_.get();
}

Frame::Frame(std::shared_ptr<const Program> program, BackendPtr backend)
    : program_(std::move(program)),
      backend_(std::move(backend)),
      buffers_(program_->slots.size()),
      addresses_(buffers_.size()),
      stamps_(buffers_.size()) {}

void Frame::bind(Memory& memory, Block& arena, void* activations) {
  const auto place = [&](void*& known, void* address) {
    if (std::exchange(known, address) != address) preparation_moved_ = body_moved_ = true;
  };
  place(activations_, activations);
  place(arena_, program_->arena_bytes ? arena.reserve(*backend_, program_->arena_bytes) : nullptr);
  for (const Program::Part* part : {&program_->preparation, &program_->body}) {
    for (const auto [slot, writes] : part->uses) {
      buffers_[slot] = &memory.find(*program_->slots[slot], writes);
      place(addresses_[slot], buffers_[slot]->address(backend_));
    }
  }
  if (body_moved_) body_ = compile(bound(program_->body), *backend_, !memory.is_replay());
  body_moved_ = false;
  prepare_if_outdated();
}

std::vector<Stage> Frame::bound(const Program::Part& part) const {
  std::vector<Stage> stages = part.stages;
  for (Stage& stage : stages) {
    for (Step& step : stage) {
      for (const Access& access : step.accesses) {
        const auto [region, offset] = program_->places[access.slot];
        void* const starts[] = {addresses_[access.slot], arena_, activations_};
        step.bind(access, static_cast<std::byte*>(starts[region]) + offset);
      }
    }
  }
  return stages;
}

void Frame::prepare_if_outdated() {
  for (const auto [slot, writes] : program_->preparation.uses) {
    if (!writes) stamps_[slot] = buffers_[slot]->version();
  }
  const auto stamp_of = [&](const std::vector<Access>& accesses) {
    Random mixed{0};
    for (const Access& access : accesses) {
      if (!access.writes) mixed = mixed.fork(stamps_[access.slot]);
    }
    for (const Access& access : accesses) {
      if (access.writes) stamps_[access.slot] = mixed.state;
    }
    return mixed.state;
  };
  bool outdated = false;
  for (const auto& [prepared, accesses] : program_->preparing)
    outdated |= stamp_of(accesses) != prepared->stamp;
  if (!outdated) return;
  if (preparation_moved_) preparation_ = backend_->compile(bound(program_->preparation));
  preparation_moved_ = false;
  for (const auto& [prepared, accesses] : program_->preparing) prepared->stamp = 0;
  launch(program_->preparation, *preparation_, 1);
  for (const auto& [prepared, accesses] : program_->preparing) prepared->stamp = stamp_of(accesses);
}

void Frame::launch(const Program::Part& part, Executable& executable, Index times) {
  for (const auto [slot, writes] : part.uses) buffers_[slot]->acquire(backend_, writes);
  executable.launch(times);
  for (const auto [slot, writes] : part.uses) {
    if (writes) buffers_[slot]->finish_writing();
  }
}

void Frame::run(Index times) {
  if (times > 0) launch(program_->body, *body_, times);
}

std::vector<StageTime> Frame::profile() {
  constexpr int kRepeats = 16, kTrials = 5;
  run();
  std::vector<StageTime> times;
  for (const Stage& stage : bound(program_->body)) {
    StageTime& time = times.emplace_back("", INFINITY);
    const std::string* previous = nullptr;
    for (const Step& step : stage) {
      if (!previous || *previous != step.name) time.steps += (previous ? ", " : "") + step.name;
      previous = &step.name;
    }
    const auto seconds = [&](int repeats, int launches) {
      const auto repeated = compile(std::vector<Stage>(repeats, stage), *backend_, false);
      double least = INFINITY;
      for (int trial = 0; trial < kTrials; ++trial) {
        const auto start = std::chrono::steady_clock::now();
        repeated->launch(launches);
        backend_->synchronize();
        const std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - start;
        least = min(least, elapsed.count() / (repeats * launches));
      }
      return least;
    };
    // A short stage is repeated, to hide the cost of starting and waiting.
    time.seconds = seconds(1, 1);
    if (time.seconds < 2e-4) time.seconds = seconds(kRepeats, backend_->is_gpu() ? 8 : 1);
  }
  return times;
}

}  // namespace caffe
