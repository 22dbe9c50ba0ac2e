#pragma once

#include <functional>
#include <unordered_map>
#include <unordered_set>

#include "caffe/detail/backend.hpp"
#include "caffe/detail/reflection.hpp"
#include "caffe/kernel/fault.hpp"

namespace caffe {

// The errors that a net's kernels can report.
class Faults {
 public:
  using Message = std::function<std::string(float value)>;

  const BufferPtr& word() const { return word_; }
  // Numbers the checks by name, so that recording a layer again gives the same kernel.
  int add(const std::string& name, Message message);
  bool has_checks() const { return !messages_.empty(); }
  // Throws and clears the reported fault, if there is one.
  void raise_if_reported();

 private:
  BufferPtr word_ = make_buffer<UInt64>(1);
  std::unordered_map<std::string, int> numbers_;
  std::vector<Message> messages_;
};

// The processes that train one net together. The pointers are to the device's memory, and on a GPU
// each call is ordered among the kernels of the calling thread.
struct Workers {
  int count;
  std::function<void(float* values, Index count)> start_sum;
  std::function<void()> finish_sums;
  std::function<void(float* value)> average;  // it has finished when the next step starts
};

// Collects the steps of a program. Nothing runs while recording, and the pointers handed out are
// placeholders: offset them and put them in functors, but never follow them.
class Recorder {
 public:
  explicit Recorder(BackendPtr backend, Faults* faults = nullptr, bool any_size = false)
      : backend_(std::move(backend)),
        faults_(faults),
        any_size_(any_size || backend_->takes_any_size()) {}

  const BackendPtr& backend() const { return backend_; }

  // Whether the GPU's kernels are to serve other batches, heights and widths too. They then take
  // those as arguments, and no choice of kernel should depend on them.
  bool any_size() const { return any_size_; }

  // Names the steps that follow, and says where their errors come from.
  void begin(std::string name, std::string place = {});

  template <class T = float>
  T* use(const BufferPtr& buffer) {
    return buffer ? use<T>(std::make_shared<Slot>(Slot{buffer->bytes(), -1, buffer})) : nullptr;
  }
  template <class T = float>
  T* use(const SlotPtr& slot) {
    return static_cast<T*>(placeholder(slot));
  }
  float* use_variable(int variable, Index count) {
    return use(std::make_shared<Slot>(Slot{4 * count, variable}));
  }

  // Uninitialised memory that lives from its first use to its last.
  template <class T = float>
  T* scratch(Index count) {
    return use<T>(std::make_shared<Slot>(Slot{count * Index(sizeof(T))}));
  }

  template <class T>
  const T* constant(const std::vector<T>& values) {
    const BufferPtr buffer = make_buffer<T>(Index(values.size()));
    std::copy(values.begin(), values.end(), buffer->write<T>());
    return use<T>(std::make_shared<Slot>(Slot{buffer->bytes(), -1, buffer, true}));
  }

  // Returns what an earlier call with the same key made, if there was one.
  const float* once(const std::string& key, const std::function<const float*()>& make);

  // From here on, the first contribution to each parameter's gradient replaces its old value.
  void start_fresh_gradients() { fresh_gradients_ = true; }
  Accumulator accumulator(float* gradient);
  // Scratch memory that an operator can take as the gradient of a parameter of its own.
  float* fresh_gradient(Index count);
  // A gradient that can be added to anywhere: zeroed first if it is due to be replaced.
  float* started(float* gradient, Index count);

  FaultReporter check(Faults::Message message);

  // Calls the functor over an extent. A team has up to `row` members, and `cycles` is a rough
  // cost of one call on the CPU, if that is more than `row`.
  template <class F>
  void map(Extent extent, const F& functor, Index row = 1, Index cycles = 1) {
    constexpr bool kTakesTeam =
        requires { functor(0, 0, 0, cpu::Solo{}); } || requires { functor(0, cpu::Solo{}); };
    constexpr Index kUsualTeam = 8;
    const Map<F> loop{extent, functor};
    add(loop, {task<Map<F>>(), extent.count(), extent.count() * max(row, cycles)},
        map_launch(extent.count(), !any_size_   ? row
                                   : kTakesTeam ? kUsualTeam
                                                : 1));
  }

  template <class F>
  void map(Index count, const F& functor, Index row = 1, Index cycles = 1) {
    map(Extent{1, 1, count}, functor, row, cycles);
  }

  // Calls the functor on packs of channels, in the order that suits `written`.
  template <class F>
  void map_channels(Sites sites, const Tensor<float>& written, const F& functor, Index loads = 1) {
    const Index rows = sites.items * sites.height;
    add(ChannelMap<F>{sites, functor},
        {task<ChannelMap<F>>(), rows, rows * sites.width * (sites.channels + 16) * loads},
        channel_map_launch(sites, written.channel_stride == 1));
  }

  // Calls functor(workgroup) for each of the workgroups that the backend has proposed.
  template <class F>
  void map_workgroups(Workgroups workgroups, const F& functor, Index cycles) {
    const bool on_chip = workgroups.gpu_bytes() <= backend_->on_chip_bytes();
    float* const memory =
        on_chip ? nullptr : scratch(workgroups.count * spaced(workgroups.slots) * workgroups.lanes);
    add(WorkgroupMap<F>{workgroups, memory, functor},
        {task<WorkgroupMap<F>>(), workgroups.count, cycles}, workgroup_launch(workgroups, on_chip));
  }

  // Calls finish(0, term(0) + ... + term(count - 1)), adding in a fixed order.
  template <class Term, class Finish>
  void sum(Index count, const Term& term, const Finish& finish) {
    constexpr Index kChunk = 1024;
    if (count <= kChunk && !any_size_)
      return map(1, SumChunks<Term, Finish>{count, count, term, finish}, count);
    const Index chunks = ceil_div(count, kChunk);
    float* const totals = scratch(chunks);
    map(chunks, SumChunks<Term, StoreScaled>{count, kChunk, term, {totals}}, kChunk);
    any_size_ ? map(1, SumChunks<Load, Finish>{chunks, chunks, {totals}, finish})
              : sum(chunks, Load{totals}, finish);
  }

  void fill(Index count, float* to, float value);
  void copy(Index count, const float* from, float* to);
  void copy_rows(Index rows, Index length, const CopyRows& copy);
  void add(Index count, const float* a, const float* b, float* to);

  // Null for a net that is alone.
  void set_workers(std::shared_ptr<const Workers> workers) { workers_ = std::move(workers); }
  // In a solver's iteration, replaces a number with the mean of all the workers'.
  void average_over_workers(float* value);
  // A step that the host takes between the device's. Such steps keep their order, are never
  // dropped, and are left out of a replay.
  void on_host(float* values, std::function<void(float*)> action);

  // For backends: a step with its own way of launching.
  template <class F>
  void add(const F& functor, CpuLaunch cpu, GpuLaunch gpu) {
    add_step(&functor, sizeof functor, typeid(F), std::move(cpu), std::move(gpu),
             [](FieldVisitor& visitor, const void* f) {
               reflection::visit(visitor, *static_cast<const F*>(f));
             });
  }

  Recording take() { return std::move(recording_); }
  // Runs the steps at once, one by one. They may use only buffers, and the CPU.
  void run();

 private:
  class StepBuilder;

  template <class Loop>
  cpu::Task task() const {
    return cpu::task_for<Loop>(backend_->instruction_set());
  }

  void* placeholder(const SlotPtr& slot);
  void add_step(const void* functor, Index bytes, const std::type_info& type, CpuLaunch cpu,
                GpuLaunch gpu, void (*visit)(FieldVisitor&, const void*));
  GpuLaunch map_launch(Index calls, Index row) const;
  static GpuLaunch workgroup_launch(Workgroups workgroups, bool on_chip);
  GpuLaunch channel_map_launch(Sites sites, bool channels_first) const;

  BackendPtr backend_;
  Faults* faults_;
  bool any_size_;
  std::shared_ptr<const Workers> workers_;
  std::string name_, place_;
  std::unordered_map<std::intptr_t, Index> slot_numbers_;
  std::unordered_map<std::string, const float*> made_;
  bool fresh_gradients_ = false;
  std::unordered_set<const float*> started_gradients_, unwritten_gradients_;
  Recording recording_;
};

}  // namespace caffe
