#include "python/bindings.hpp"

namespace caffe {
namespace {

void bind_backends(nb::module_& m) {
  nb::class_<Backend>(m, "Backend")
      .def_prop_ro("is_gpu", &Backend::is_gpu)
      .def_prop_ro("name", &Backend::name);
  nb::class_<Kernel>(m, "Kernel")
      .def_ro("step", &Kernel::step)
      .def_ro("name", &Kernel::name)
      .def_ro("files", &Kernel::files);
  nb::class_<GpuProperties>(m, "GpuProperties")
      .def(nb::init<const GpuProperties&>())
      .def(nb::init<std::string, int, int, Index, Index, Index, Index, int>(), "name"_a,
           "architecture"_a, "multiprocessors"_a, "memory_bytes"_a, "shared_bytes"_a,
           "pooled_shared_bytes"_a, "reserved_shared_bytes"_a, "registers"_a)
      .def_rw("name", &GpuProperties::name)
      .def_rw("architecture", &GpuProperties::architecture)
      .def_rw("multiprocessors", &GpuProperties::multiprocessors)
      .def_rw("memory_bytes", &GpuProperties::memory_bytes)
      .def_rw("shared_bytes", &GpuProperties::shared_bytes)
      .def_rw("pooled_shared_bytes", &GpuProperties::pooled_shared_bytes)
      .def_rw("reserved_shared_bytes", &GpuProperties::reserved_shared_bytes)
      .def_rw("registers", &GpuProperties::registers);

  using PythonCompiler = std::function<std::vector<nb::bytes>(const std::vector<std::string>&)>;
  m.def(
      "cuda_backend",
      [](int ordinal, GpuProperties target, bool tf32, PythonCompiler compile,
         std::function<void(std::vector<Kernel>)> admit, bool wide_indices, bool any_size) {
        const KernelCompiler compiler = [compile](const std::vector<std::string>& sources) {
          const nb::gil_scoped_acquire acquire;
          std::vector<std::string> images;
          for (const nb::bytes& image : compile(sources))
            images.emplace_back(image.c_str(), image.size());
          return images;
        };
        const GpuOptions options{target, tf32, compiler, admit, wide_indices, any_size};
        return ordinal < 0 ? cuda_compile_only_backend(options) : cuda_backend(ordinal, options);
      },
      "ordinal"_a, "target"_a, "tf32"_a, "compile"_a, "admit"_a.none() = nb::none(),
      "wide_indices"_a = false, "any_size"_a = false,
      "With a negative ordinal, the backend compiles its kernels but runs nothing.");
  m.def("plain_backend", plain_backend);
  m.def("cuda_driver_version", cuda_driver_version);
  m.def("cpu_backend", cpu_backend, "threads"_a = 0);
  m.def("limit_host_memory", limit_host_memory);
  m.def("cpu_threads", cpu_threads);
  m.def("set_cpu_threads", set_cpu_threads);
  m.def("list_gpus", list_gpus);
}

}  // namespace
}  // namespace caffe

NB_MODULE(_core, m) {
  nb::set_leak_warnings(false);  // scripts keep their nets until the interpreter exits
  const nb::exception<caffe::Error> error(m, "Error", PyExc_RuntimeError);
  nb::exception<caffe::Diverged>(m, "DivergedError", error);
  nb::exception<caffe::OutOfMemory>(m, "OutOfMemoryError", error);
  caffe::bind_backends(m);
  caffe::bind_blob(m);
  caffe::bind_descriptions(m);
  caffe::bind_net(m);
  caffe::bind_function(m);
}
