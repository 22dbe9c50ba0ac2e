#include "caffe/detail/backend.hpp"

#include <algorithm>
#include <atomic>
#include <cstdlib>

#include "backend/cpu/convolution.hpp"
#include "backend/cpu/thread_pool.hpp"
#include "caffe/error.hpp"

namespace caffe {
namespace cpu {
namespace {

std::atomic<int> thread_count = 1;

// Each thread has a queue in each stage, holding the same part of the batch every time so that its
// cache stays useful. A thread that has emptied its own takes from the others.
class CpuExecutable final : public Executable {
 public:
  CpuExecutable(std::vector<Stage> stages, int threads)
      : threads_(threads), stages_(std::move(stages)), queues_(stages_.size() * threads_) {
    for (size_t w = 0; w < stages_.size(); ++w) {
      std::ranges::stable_sort(stages_[w], std::greater(),
                               [](const Step& s) { return s.cpu.work; });
      for (const Step& step : stages_[w]) enqueue(step, &queues_[w * threads_]);
      stage_ends_.push_back(pieces_);
    }
  }

  void launch(Index times) override {
    for (Index run = 0; run < times; ++run) {
      for (Queue& queue : queues_) queue.next.store(0, std::memory_order_relaxed);
      finished_ = 0;
      share_work(parallel_ ? threads_ : 1, [this](int thread) { work(thread); });
      if (failed_.exchange(false)) std::rethrow_exception(failure_);
    }
  }

 private:
  struct Piece {
    const Step* step;
    Index begin, end;
  };

  struct alignas(64) Queue {
    std::vector<Piece> pieces;
    std::atomic<size_t> next;
  };

  void enqueue(const Step& step, Queue* queues) {
    constexpr Index kLeastWork = 4096, kPiecesPerThread = 16;
    const Index units = step.cpu.units;
    const Index pieces =
        std::clamp(step.cpu.work / kLeastWork, Index(1), min(units, kPiecesPerThread * threads_));
    for (Index i = 0; i < pieces; ++i) {
      queues[i * threads_ / pieces].pieces.push_back(
          {&step, units * i / pieces, units * (i + 1) / pieces});
    }
    pieces_ += pieces;
    parallel_ |= pieces > 1;
  }

  void work(int thread) {
    for (size_t w = 0; w < stages_.size(); ++w) {
      Index done = 0;
      for (int i = 0; i < threads_ && finished_ + done < stage_ends_[w]; ++i) {
        Queue& queue = queues_[w * threads_ + (thread + i) % threads_];
        if (queue.next >= queue.pieces.size()) continue;
        for (size_t next; (next = queue.next++) < queue.pieces.size(); ++done) {
          const auto& [step, begin, end] = queue.pieces[next];
          try {
            if (!failed_) step->cpu.task(step->functor.data(), begin, end);
          } catch (...) {  // a kernel may run out of working memory
            if (!failed_.exchange(true)) failure_ = std::current_exception();
          }
        }
      }
      if (done > 0) finished_ += done;
      for (int spins = 0; finished_ < stage_ends_[w];) relax(spins);
    }
  }

  const int threads_;
  std::vector<Stage> stages_;
  std::vector<Queue> queues_;
  std::vector<Index> stage_ends_;
  Index pieces_ = 0;
  bool parallel_ = false;
  std::atomic<bool> failed_ = false;
  std::exception_ptr failure_;
  alignas(64) std::atomic<Index> finished_;
};

class CpuBackend final : public Backend {
 public:
  explicit CpuBackend(int fixed_threads) : fixed_threads_(fixed_threads) {}

  bool is_gpu() const override { return false; }

  std::string name() const override {
    constexpr const char* kNames[] = {"baseline", "AVX2", "AVX-512"};
    const int threads = this->threads();
    return text(kNames[int(instruction_set())], ", ", threads,
                threads == 1 ? " thread" : " threads");
  }

  std::shared_ptr<void> allocate(Index bytes) override { return allocate_host(bytes); }
  std::shared_ptr<void> allocate_scratch(Index bytes) override {
    return allocate_host(bytes, false);
  }

  std::unique_ptr<Executable> compile(std::vector<Stage> stages) override {
    return std::make_unique<CpuExecutable>(std::move(stages), threads());
  }

  InstructionSet instruction_set() const override { return cpu::instruction_set(); }

  // The last-level caches of two clusters of cores.
  Index cached_bytes() const override { return threads() > 1 ? 64 << 20 : 0; }

  Workgroups workgroups(Index quads, Index slots, Index) const override {
    constexpr Index kWorkgroupsPerThread = 2;
    const int lanes = 4 << int(instruction_set());
    const Index sets = ceil_div(4 * quads, lanes),
                count = min(sets, kWorkgroupsPerThread * threads());
    return {count, lanes, slots, ceil_div(sets, count)};
  }

  void correlate(Recorder& recorder, const Correlation& product) const override {
    record_correlation(recorder, product, threads());
  }

  Partials weight_gradient(Recorder& recorder, const WeightGradient& product) const override {
    return record_weight_gradient(recorder, product, threads());
  }

 private:
  int threads() const { return fixed_threads_ > 0 ? fixed_threads_ : thread_count.load(); }

  const int fixed_threads_;
};

InstructionSet supported_instruction_set() {
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512dq") &&
      __builtin_cpu_supports("avx512bw")) {
    return InstructionSet::kAvx512;
  }
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) return InstructionSet::kAvx2;
#endif
  return InstructionSet::kBaseline;
}

InstructionSet allowed_instruction_set() {
  const char* const variable = std::getenv("CAFFE_CPU");
  const std::string_view name = variable ? variable : "";
  if (name == "baseline") return InstructionSet::kBaseline;
  if (name == "avx2") return InstructionSet::kAvx2;
  require(name.empty() || name == "avx512", "CAFFE_CPU is \"", name,
          "\", but it must be avx512, avx2 or baseline");
  return InstructionSet::kAvx512;
}

}  // namespace

InstructionSet instruction_set() {
  static const InstructionSet chosen = min(supported_instruction_set(), allowed_instruction_set());
  return chosen;
}

}  // namespace cpu

BackendPtr cpu_backend(int threads) { return std::make_shared<cpu::CpuBackend>(threads); }

bool same_bytes(const void* a, const void* b, Index bytes) {
  constexpr Index kPiece = 32 << 10;
  std::atomic<Index> next = 0;
  std::atomic<bool> same = true;
  cpu::share_work(bytes > 2 * kPiece ? cpu_threads() : 1, [&](int) {
    for (Index at; same && (at = next.fetch_add(kPiece)) < bytes;) {
      if (std::memcmp(static_cast<const char*>(a) + at, static_cast<const char*>(b) + at,
                      min(kPiece, bytes - at)))
        same = false;
    }
  });
  return same;
}

int cpu_threads() { return cpu::thread_count; }

void set_cpu_threads(int threads) {
  require(threads >= 1 && threads <= 1024, "the thread count must be 1 to 1024, not ", threads);
  cpu::thread_count = threads;
}

}  // namespace caffe
