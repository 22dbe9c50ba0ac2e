#include "caffe/recorder.hpp"

#include <cxxabi.h>

#include <bit>
#include <cstdint>
#include <cstring>
#include <regex>

#include "caffe/error.hpp"
#include "caffe/shape.hpp"

namespace caffe {
namespace {

// A placeholder is a slot's number above an offset into it.
constexpr int kOffsetBits = 41;
static_assert(Shape::kMaxCount * sizeof(float) < Index(1) << kOffsetBits);

// Leaves room for the sums and round-ups in index arithmetic.
constexpr Index kNarrowLimit = Index(1) << 30;

struct HostStep {
  float* values;
};

std::string type_name(const std::type_info& type) {
  const std::unique_ptr<char, void (*)(void*)> name(
      abi::__cxa_demangle(type.name(), nullptr, nullptr, nullptr), std::free);
  return name.get();
}

}  // namespace

int Faults::add(const std::string& name, Message message) {
  const int number = numbers_.emplace(name, int(numbers_.size()) + 1).first->second;
  messages_.resize(numbers_.size());
  messages_[number - 1] = std::move(message);
  return number;
}

void Faults::raise_if_reported() {
  const UInt64 word = *word_->read<UInt64>();
  if (word == 0) return;
  *word_->write<UInt64>() = 0;
  const float value = std::bit_cast<float>(std::uint32_t(word));
  if (word >> 32 == FaultReporter::kDiverged)
    throw Diverged(text("the loss is ", value == value ? text(value) : "nan"));
  throw Error(messages_[(word >> 32) - 1](value));
}

Kernel Step::kernel() const {
  static const std::regex kNamespaces(R"((\w+|\(anonymous namespace\))::)");
  std::string described = std::regex_replace(type_name(*type), kNamespaces, "");
  const bool on_gpu = !expression.empty();
  if (const std::string& variant = on_gpu ? gpu.variant : cpu.variant; !variant.empty())
    described += ", " + variant;
  if (on_gpu && needs_wide_index) described += ", 64-bit indices";
  if (any_size) described += ", any size";
  return {name, described, sources};
}

std::vector<Kernel> kernels_of(const std::vector<Stage>& stages) {
  std::vector<Kernel> kernels;
  for (const Stage& stage : stages) {
    for (const Step& step : stage) kernels.push_back(step.kernel());
  }
  return kernels;
}

void* Step::address(const Access& access) const {
  void* pointer;
  std::memcpy(&pointer, &functor[access.field], sizeof pointer);
  return pointer;
}

void Step::bind(const Access& access, void* slot_address) {
  const void* const pointer = static_cast<std::byte*>(slot_address) + access.offset;
  std::memcpy(&functor[access.field], &pointer, sizeof pointer);
}

// Fills in a step's accesses and source text from its functor's fields.
class Recorder::StepBuilder final : public FieldVisitor {
 public:
  StepBuilder(Step& step, const std::vector<SlotPtr>& slots, bool wants_source)
      : step_(step), slots_(slots), wants_source_(wants_source) {}

  void open(const char* source_file) override {
    if (source_file && wants_source_) step_.sources.emplace_back(source_file);
    write("{");
  }

  void close() override { write("},"); }

  void integer(Int64 value, const std::type_info* enumeration, Role role) override {
    step_.fields.push_back(value);
    if (!wants_source_) return;
    step_.needs_wide_index |= std::abs(value) >= kNarrowLimit;
    if (enumeration) return write(type_name(*enumeration), '(', value, "),");
    if (!is_argument(role)) return write(value, ',');
    step_.arguments.push_back(role == Role::kQuads ? value / 4 : value);
    write(role == Role::kQuads ? "4*#," : "#,");
  }

  void real(float value, Role role) override {
    const int bits = std::bit_cast<int>(value);
    step_.fields.push_back(bits);
    if (!is_argument(role)) return write("__int_as_float(", bits, "),");
    step_.arguments.push_back(bits);
    write("__int_as_float(int(#)),");
  }

  void pointer(const void* field, const std::type_info& type, bool writes) override {
    std::intptr_t placeholder;
    std::memcpy(&placeholder, field, sizeof placeholder);
    if (placeholder == 0) return write("nullptr,");
    const Index number = placeholder >> kOffsetBits;
    require(number >= 1 && number <= std::ssize(slots_),
            "a functor holds a pointer that did not come from the recorder");
    step_.accesses.push_back({int(number - 1), placeholder - (number << kOffsetBits),
                              static_cast<const std::byte*>(field) - step_.functor.data(), writes});
    step_.needs_wide_index |= slots_[number - 1]->bytes >= kNarrowLimit;
    if (wants_source_) write('(', type_name(type), ")@,");
  }

 private:
  bool is_argument(Role role) const {
    return role == Role::kArgument || (step_.any_size && role != Role::kFixed);
  }

  template <class... Parts>
  void write(const Parts&... parts) {
    if (wants_source_) step_.expression += text(parts...);
  }

  Step& step_;
  const std::vector<SlotPtr>& slots_;
  const bool wants_source_;
};

void Recorder::begin(std::string name, std::string place) {
  name_ = std::move(name);
  place_ = std::move(place);
}

// Slots for the same variable or buffer are one.
void* Recorder::placeholder(const SlotPtr& slot) {
  if (!slot) return nullptr;
  const void* const identity = slot->buffer ? static_cast<void*>(slot->buffer.get()) : slot.get();
  const auto [entry, added] = slot_numbers_.emplace(
      slot->variable >= 0 ? ~slot->variable : reinterpret_cast<std::intptr_t>(identity),
      recording_.slots.size() + 1);
  if (added) recording_.slots.push_back(slot);
  return reinterpret_cast<void*>(entry->second << kOffsetBits);
}

void Recorder::run() {
  std::vector<Stage> stages;
  for (Step& step : recording_.steps) {
    for (const Access& access : step.accesses)
      step.bind(access, recording_.slots[access.slot]->buffer->write<void>());
    stages.push_back({std::move(step)});
  }
  backend_->compile(std::move(stages))->launch(1);
}

const float* Recorder::once(const std::string& key, const std::function<const float*()>& make) {
  const float*& made = made_[key];
  return made ? made : made = make();
}

Accumulator Recorder::accumulator(float* gradient) {
  const bool starts = fresh_gradients_ && started_gradients_.insert(gradient).second;
  return {gradient, unwritten_gradients_.erase(gradient) || starts};
}

float* Recorder::fresh_gradient(Index count) {
  float* const gradient = scratch(count);
  unwritten_gradients_.insert(gradient);
  return gradient;
}

float* Recorder::started(float* gradient, Index count) {
  if (accumulator(gradient).overwrite) fill(count, gradient, 0);
  return gradient;
}

FaultReporter Recorder::check(Faults::Message message) {
  const int number = faults_->add(
      place_, [place = place_, message](float value) { return place + ": " + message(value); });
  return {use<UInt64>(faults_->word()), number};
}

void Recorder::fill(Index count, float* to, float value) { map(count, Fill{to, value}); }

void Recorder::copy(Index count, const float* from, float* to) {
  if (from != to) map(count, Copy<float>{from, to});
}

void Recorder::copy_rows(Index rows, Index length, const CopyRows& copy) {
  map(Extent{1, rows, length}, copy);
}

void Recorder::add(Index count, const float* a, const float* b, float* to) {
  map(count, Add{a, b, to});
}

void Recorder::average_over_workers(float* value) {
  if (workers_) on_host(value, workers_->average);
}

void Recorder::on_host(float* values, std::function<void(float*)> action) {
  add(HostStep{values}, {.units = 1}, {.entry = {}, .blocks = 1});
  recording_.steps.back().on_host = std::move(action);
}

void Recorder::add_step(const void* functor, Index bytes, const std::type_info& type, CpuLaunch cpu,
                        GpuLaunch gpu, void (*visit)(FieldVisitor&, const void*)) {
  const bool on_gpu = backend_->is_gpu();
  if ((on_gpu ? gpu.blocks : cpu.units) == 0) return;
  Step& step = recording_.steps.emplace_back();
  step.name = name_;
  step.type = &type;
  step.fields.reserve(bytes / 4);
  step.functor.resize(bytes);
  std::memcpy(step.functor.data(), functor, bytes);
  step.cpu = std::move(cpu);
  step.gpu = std::move(gpu);
  step.needs_wide_index =
      backend_->has_wide_indices() || step.gpu.blocks * kGpuBlockThreads >= kNarrowLimit;
  step.any_size = any_size_;
  if (on_gpu) step.expression = type_name(type);
  StepBuilder builder(step, recording_.slots, on_gpu);
  visit(builder, step.functor.data());
}

GpuLaunch Recorder::map_launch(Index calls, Index row) const {
  if (!backend_->is_gpu()) return {};
  const Index team = min(Index(std::bit_ceil(UInt64(min(row, 32)))), 32);
  return {text("map<", team, '>'), ceil_div(calls * team, kGpuBlockThreads)};
}

GpuLaunch Recorder::workgroup_launch(Workgroups workgroups, bool on_chip) {
  return {.entry = text("map_workgroups<", workgroups.lanes, ", ", on_chip, '>'),
          .blocks = workgroups.count,
          .shared_bytes = on_chip ? workgroups.gpu_bytes() : 4 * kGpuBlockThreads,
          .registers = 128,
          .alone = true,
          .variant = text(workgroups.lanes, " lanes, ",
                          workgroups.turns > 1 ? "several turns" : "one turn",
                          on_chip ? ", on chip" : ", off chip")};
}

GpuLaunch Recorder::channel_map_launch(Sites sites, bool channels_first) const {
  if (!backend_->is_gpu()) return {};
  const Index quads = sites.items * sites.height * sites.width * ceil_div(sites.channels, 4);
  return {text("map_channels<", channels_first, '>'), ceil_div(quads, kGpuBlockThreads)};
}

}  // namespace caffe
