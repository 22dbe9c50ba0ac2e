#include "runtime/program.hpp"

#include <algorithm>
#include <chrono>

#include "caffe/error.hpp"

namespace caffe {
namespace {

template <class Visit>
void each_access(std::vector<Stage>& stages, Visit visit) {
  for (Stage& stage : stages) {
    for (Step& step : stage) {
      for (const Access& access : step.accesses) visit(step, access);
    }
  }
}

}  // namespace

Program::Program(Recorder& recorder, const Placement& placement, bool optimise)
    : backend_(recorder.backend()) {
  std::vector<Step> steps = prune_dead_steps(recorder.take_steps(), placement.kept), early;
  if (optimise) early = take_preparation(steps, recorder.steady_buffers());
  if (!early.empty()) {
    BufferSet results = placement.kept;
    for (const Step& step : steps) {
      for (const Access& access : step.accesses) results.insert(access.buffer.get());
    }
    preparation_.reset(new Program(backend_));
    preparation_->build(std::move(early), {results}, true);
  }
  build(std::move(steps), placement, optimise);
}

void Program::build(std::vector<Step> steps, const Placement& placement, bool optimise) {
  Arena arena;
  if (optimise) {
    stages_ = group_into_stages(std::move(steps));
    // Taking memory over from another core's cache is slower than fetching it anew.
    const Index cached = backend_->cached_bytes();
    arena = overlay_buffers(stages_, placement.kept, cached > 0);
    if (cached > 0 && arena.bytes > cached) arena = overlay_buffers(stages_, placement.kept, false);
  } else {
    for (Step& step : steps) stages_.push_back({std::move(step)});
  }
  Index bytes = arena.bytes + placement.fixed.bytes;
  each_access(stages_, [&](Step&, const Access& access) {
    if (arena.offsets.contains(access.buffer.get()) ||
        placement.fixed.offsets.contains(access.buffer.get()))
      return;
    const auto [entry, added] = writes_.emplace(access.buffer, false);
    entry->second |= access.writes;
    bytes += added ? access.buffer->bytes() : 0;
  });
  try {
    bind(arena, placement);
  } catch (const OutOfMemory& error) {
    throw OutOfMemory(text(error.what(), ". This pass needs ", mebibytes(bytes),
                           " in all; try a smaller batch_size, with iter_size"));
  }
  executable_ = backend_->compile(stages_);
}

void Program::bind(const Arena& arena, const Placement& placement) {
  if (placement.fixed.bytes > 0) fixed_ = placement.shared(placement.fixed.bytes);
  if (arena.bytes > 0)
    arena_ = placement.shared && !fixed_ ? placement.shared(arena.bytes)
                                         : backend_->allocate_scratch(arena.bytes);
  each_access(stages_, [&](Step& step, const Access& access) {
    void* address = arena.address(arena_.get(), access.buffer.get());
    if (!address) address = placement.fixed.address(fixed_.get(), access.buffer.get());
    step.bind(access, address ? address : access.buffer->acquire(backend_, false));
  });
}

void Program::run(Index times) {
  if (times == 0) return;
  if (preparation_) preparation_->run_if_outdated();
  for (const auto& [buffer, writes] : writes_) buffer->acquire(backend_, writes);
  executable_->launch(times);
  for (const auto& [buffer, writes] : writes_) {
    if (writes) buffer->finish_writing();
  }
}

void Program::run_if_outdated() {
  UInt64 version = 0;
  for (const auto& [buffer, writes] : writes_) version += writes ? 0 : buffer->version();
  if (version != version_run_) run();
  version_run_ = version;
}

void Program::list_kernels(std::vector<Kernel>& kernels) const {
  if (preparation_) preparation_->list_kernels(kernels);
  std::ranges::move(kernels_of(stages_), std::back_inserter(kernels));
}

std::vector<StageTime> Program::profile() {
  constexpr int kRepeats = 16, kTrials = 5;
  run();
  std::vector<StageTime> times;
  for (const Stage& stage : stages_) {
    StageTime& time = times.emplace_back("", INFINITY);
    const std::string* previous = nullptr;
    for (const Step& step : stage) {
      if (!previous || *previous != step.name) time.steps += (previous ? ", " : "") + step.name;
      previous = &step.name;
    }
    const auto seconds = [&](int repeats, int launches) {
      const auto repeated = backend_->compile(std::vector<Stage>(repeats, stage));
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
