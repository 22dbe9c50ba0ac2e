#include "cuda/codegen.hpp"

#include <algorithm>
#include <set>
#include <span>

#include "caffe/error.hpp"

namespace caffe::cuda {
namespace {

// Keeps the argument list, and the time to compile one kernel, within bounds.
constexpr size_t kMostStepsInLaunch = 32;
constexpr int kRegistersPerMultiprocessor = 65536;

// The step's functor, with an argument of the launch in place of each pointer.
std::string bound_expression(const Step& step, std::vector<void*>& arguments) {
  std::string expression;
  auto access = step.accesses.begin();
  for (const char c : step.expression) {
    if (c != '@') {
      expression += c;
      continue;
    }
    expression += text('p', arguments.size());
    arguments.push_back(step.address(*access++));
  }
  expression.pop_back();  // the comma that follows every value
  return expression;
}

Launch generate(std::span<const Step* const> steps) {
  Launch launch;
  std::set<std::string> sources{"cuda/device/loops.cuh"};
  std::string body;
  bool wide = false;
  int registers = 0;
  for (const Step* step : steps) {
    sources.insert(step->sources.begin(), step->sources.end());
    body += text("  if (block < ", launch.blocks + step->gpu.blocks,
                 ") return caffe::cuda::", step->gpu.entry, "(\n      ",
                 bound_expression(*step, launch.arguments), ", block - ", launch.blocks, ");\n");
    launch.blocks += step->gpu.blocks;
    launch.shared_bytes = greater(launch.shared_bytes, step->gpu.shared_bytes);
    registers = greater(registers, step->gpu.registers);
    wide |= step->needs_wide_index;
  }
  require(launch.blocks < Index(1) << 31, steps[0]->name, " is too large for one GPU launch");

  std::string includes, parameters, assumptions;
  for (const std::string& source : sources) includes += text("#include \"", source, "\"\n");
  for (size_t i = 0; i < launch.arguments.size(); ++i) {
    parameters += text(i ? ", " : "", "char* p", i);
    assumptions += text(" __builtin_assume(p", i, " != nullptr);");
  }
  const std::string occupancy =
      registers ? text(", ", kRegistersPerMultiprocessor / kGpuBlockThreads / registers) : "";
  launch.source = text(wide ? "" : "#define CAFFE_NARROW_INDEX\n", includes,
                       "extern \"C\" __global__ void __launch_bounds__(", kGpuBlockThreads,
                       occupancy, ") ", kEntryPoint, '(', parameters, ") {\n ", assumptions,
                       "\n  const unsigned block = caffe::cuda::begin_wave();\n", body, "}\n");
  return launch;
}

}  // namespace

std::vector<Launch> generate_launches(const std::vector<Wave>& waves) {
  std::vector<Launch> launches;
  for (const Wave& wave : waves) {
    std::vector<const Step*> steps;
    for (const Step& step : wave) steps.push_back(&step);
    // Blocks start in order, so the long ones of the matrix products go first.
    std::ranges::stable_sort(steps, std::greater(), [](const Step* s) { return s->gpu.registers; });
    // A launch takes the registers of its greediest step, which would slow a leaner product.
    for (size_t first = 0, end = 0; first < steps.size(); first = end) {
      const auto joins = [&](const Step* step) {
        if (step->gpu.alone || steps[first]->gpu.alone) return step == steps[first];
        return step->gpu.registers == 0 || step->gpu.registers == steps[first]->gpu.registers;
      };
      while (end < steps.size() && end - first < kMostStepsInLaunch && joins(steps[end])) ++end;
      launches.push_back(generate({steps.data() + first, end - first}));
    }
  }
  return launches;
}

}  // namespace caffe::cuda
