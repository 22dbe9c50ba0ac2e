#include "net/function.hpp"

#include "backend/cpu/thread_pool.hpp"
#include "python/bindings.hpp"

namespace caffe {
namespace {

using Address = std::uintptr_t;
using Arguments = std::vector<Argument>;
using Shapes = std::vector<std::vector<Index>>;

void run(Function& function, bool backward, const std::vector<Address>& arrays, Address tape,
         Address scratch, Address stream) {
  const auto pointer = [](Address address) { return reinterpret_cast<void*>(address); };
  std::vector<void*> arguments;
  arguments.reserve(arrays.size());
  for (const Address array : arrays) arguments.push_back(pointer(array));
  const nb::gil_scoped_release release;
  function.run(backward, {arguments, pointer(tape), pointer(scratch), pointer(stream)});
}

}  // namespace

void bind_function(nb::module_& m) {
  nb::class_<Argument>(m, "Argument")
      .def(nb::init<int, Index, int, bool, bool, bool, bool, bool>(), "index"_a, "components"_a = 1,
           "axis"_a = 1, "channels_last"_a = false, "apart"_a = false, "conjugated"_a = false,
           "transposed"_a = false, "wants_gradient"_a = false);

  nb::class_<Function>(m, "Function")
      .def(
          "__init__",
          [](Function* self, Net& net, Arguments inputs, Arguments parameters, Arguments outputs,
             const Shapes& shapes, bool any_size) {
            const Function::Signature signature{
                inputs, parameters, outputs, {shapes.begin(), shapes.end()}, any_size};
            locked(net, [&] { new (self) Function(net, signature); });
          },
          "net"_a, "inputs"_a, "parameters"_a, "outputs"_a, "shapes"_a, "any_size"_a = false)
      .def_prop_ro("output_shapes",
                   [](const Function& self) {
                     return Shapes(self.output_shapes().begin(), self.output_shapes().end());
                   })
      .def_prop_ro("state_bytes", &Function::state_bytes)
      .def_prop_ro("seed_offsets", &Function::seed_offsets)
      .def_prop_ro("tape_bytes", &Function::tape_bytes)
      .def_prop_ro("has_backward", &Function::has_backward)
      .def("scratch_bytes", [](const Function& self,
                               bool backward) { return self.pass(backward).program().arena_bytes; })
      .def(
          "arrays_used",
          [](const Function& self, bool backward, bool written) {
            return self.pass(backward).arguments(written);
          },
          "backward"_a, "written"_a)
      .def("kernels", &Function::kernels)
      .def("run", run, "backward"_a, "arrays"_a, "tape"_a, "scratch"_a, "stream"_a,
           "Takes addresses, which the caller vouches for.");

  m.def(
      "count_statistics",
      [](const Net& net, int index) {
        const Layer& layer = *net.layers().at(index);
        return layer.traits().learns ? layer.traits().statistics : int(layer.blobs().size());
      },
      "How many of a layer's last blobs it updates itself.");
  m.def("borrow_openmp", cpu::borrow_openmp);
}

}  // namespace caffe
