#include "runtime/relocation.hpp"

#include <list>
#include <mutex>

namespace caffe {
namespace {

// Each run in progress has a copy of the steps, into which it writes its addresses.
class HostRelocatable final : public Relocatable {
 public:
  HostRelocatable(BackendPtr backend, std::vector<Stage> stages)
      : backend_(std::move(backend)), stages_(std::move(stages)) {}

  void launch(std::span<void* const> slots, void*) override {
    std::list<Copy> own;
    {
      const std::lock_guard lock(mutex_);
      if (!idle_.empty()) own.splice(own.begin(), idle_, idle_.begin());
    }
    if (own.empty()) compile(own.emplace_back(stages_));
    for (Stage& stage : own.front().stages) {
      for (Step& step : stage) {
        for (const Access& access : step.accesses) step.bind(access, slots[access.slot]);
      }
    }
    own.front().executable->launch(1);
    const std::lock_guard lock(mutex_);
    idle_.splice(idle_.begin(), own);
  }

 private:
  struct Copy {
    explicit Copy(std::vector<Stage> stages) : stages(std::move(stages)) {}
    std::vector<Stage> stages;
    std::unique_ptr<Executable> executable;
  };

  // The backend gets steps that only point to the copy's.
  void compile(Copy& copy) const {
    std::vector<Stage> proxies;
    for (const Stage& stage : copy.stages) {
      proxies.emplace_back();
      for (const Step& step : stage) {
        Step& proxy = proxies.back().emplace_back();
        const Step* const address = &step;
        proxy.functor.resize(sizeof address);
        std::memcpy(proxy.functor.data(), &address, sizeof address);
        proxy.cpu = step.cpu;
        proxy.cpu.task = [](const void* functor, Index begin, Index end) {
          const Step& real = **static_cast<const Step* const*>(functor);
          real.cpu.task(real.functor.data(), begin, end);
        };
      }
    }
    copy.executable = backend_->compile(std::move(proxies));
  }

  const BackendPtr backend_;
  const std::vector<Stage> stages_;
  std::mutex mutex_;
  std::list<Copy> idle_;
};

}  // namespace

std::unique_ptr<Relocatable> compile_relocatable(const BackendPtr& backend,
                                                 std::vector<Stage> stages) {
  if (auto* const gpu = dynamic_cast<StreamingBackend*>(backend.get()))
    return gpu->compile_relocatable(std::move(stages));
  return std::make_unique<HostRelocatable>(backend, std::move(stages));
}

}  // namespace caffe
