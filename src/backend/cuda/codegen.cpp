#include "backend/cuda/codegen.hpp"

#include <algorithm>
#include <set>
#include <span>
#include <utility>

#include "caffe/error.hpp"

namespace caffe::cuda {
namespace {

// Keeps the argument list, and the time to compile one kernel, within bounds.
constexpr size_t kMostStepsInLaunch = 32, kMostParameters = 500;

// A launch's parameters, which are all 8 bytes wide.
struct Signature {
  std::string declarations, assumptions;
  std::vector<Int64> values;

  std::string add_pointer(void* address) {
    const std::string name = add("char* p", reinterpret_cast<Int64>(address));
    assumptions += text(" __builtin_assume(p", name, " != nullptr);");
    return 'p' + name;
  }
  std::string add_integer(Int64 value) {
    return text("caffe::Index(n", add("long long n", value), ')');
  }

 private:
  std::string add(const char* declaration, Int64 value) {
    const std::string number = std::to_string(values.size());
    declarations += (values.empty() ? "" : ", ") + (declaration + number);
    values.push_back(value);
    return number;
  }
};

// The step's functor, with a parameter of the launch in place of each pointer and argument.
std::string bound_expression(const Step& step, Signature& signature) {
  std::string expression;
  auto access = step.accesses.begin();
  auto argument = step.arguments.begin();
  for (const char c : step.expression) {
    if (c == '@') {
      expression += signature.add_pointer(step.address(*access++));
    } else if (c == '#') {
      expression += signature.add_integer(*argument++);
    } else {
      expression += c;
    }
  }
  expression.pop_back();  // the comma that follows every value
  return expression;
}

Launch generate(std::span<const Step* const> steps, const GpuProperties& gpu) {
  Launch launch;
  Signature signature;
  std::set<std::string> sources{"backend/cuda/kernel/loops.cuh"};
  std::string body, start = "0";
  bool wide = false;
  int registers = 0;
  for (const Step* step : steps) {
    sources.insert(step->sources.begin(), step->sources.end());
    launch.blocks += step->gpu.blocks;
    const std::string end =
        step->any_size ? signature.add_integer(launch.blocks) : text(launch.blocks);
    body +=
        text("  if (block < ", end, ") return caffe::cuda::", step->gpu.entry, "(\n      ",
             bound_expression(*step, signature), ", block - ", std::exchange(start, end), ");\n");
    launch.shared_bytes = max(launch.shared_bytes, step->gpu.shared_bytes);
    registers = max(registers, step->gpu.registers);
    wide |= step->needs_wide_index;
  }
  require(launch.blocks < Index(1) << 31, steps[0]->name, " is too large for one GPU launch");
  require(launch.shared_bytes <= gpu.shared_bytes, steps[0]->name, " needs ", launch.shared_bytes,
          " bytes of shared memory, but ", gpu.name, " has ", gpu.shared_bytes);

  std::string includes;
  for (const std::string& source : sources) includes += text("#include \"", source, "\"\n");
  launch.arguments = signature.values;
  const std::string occupancy =
      registers ? text(", ", gpu.resident_blocks(launch.shared_bytes, registers)) : "";
  launch.source =
      text(wide ? "" : "#define CAFFE_NARROW_INDEX\n", includes,
           "extern \"C\" __global__ void __launch_bounds__(", kGpuBlockThreads, occupancy, ") ",
           kEntryPoint, '(', signature.declarations, ") {\n ", signature.assumptions,
           "\n  const unsigned block = caffe::cuda::begin_stage();\n", body, "}\n");
  return launch;
}

}  // namespace

std::vector<Launch> generate_launches(const std::vector<Stage>& stages, const GpuProperties& gpu) {
  std::vector<Launch> launches;
  for (const Stage& stage : stages) {
    std::vector<const Step*> steps;
    for (const Step& step : stage) steps.push_back(&step);
    // Blocks start in order, so the long ones of the matrix products go first.
    std::ranges::stable_sort(steps, std::greater(), [](const Step* s) { return s->gpu.registers; });
    // A launch takes the registers of its greediest step, which would slow a leaner product.
    for (size_t first = 0, end = 0; first < steps.size(); first = end) {
      size_t parameters = 0;
      const auto joins = [&](const Step* step) {
        parameters += step->accesses.size() + step->arguments.size() + 1;
        if (parameters > kMostParameters) return step == steps[first];
        if (step->gpu.alone || steps[first]->gpu.alone) return step == steps[first];
        return step->gpu.registers == 0 || step->gpu.registers == steps[first]->gpu.registers;
      };
      while (end < steps.size() && end - first < kMostStepsInLaunch && joins(steps[end])) ++end;
      launches.push_back(generate({steps.data() + first, end - first}, gpu));
    }
  }
  return launches;
}

}  // namespace caffe::cuda
