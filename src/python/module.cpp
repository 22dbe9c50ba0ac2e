// caffe._core. The GIL is released before any net is locked, because a net that is running may
// call back into Python for data or kernels.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/function.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include <cstring>

#include "core/solver.hpp"

namespace nb = nanobind;
using namespace nb::literals;

namespace caffe {
namespace {

using FloatView = nb::ndarray<nb::numpy, float>;
template <class... T>
using HostArray = nb::ndarray<T..., nb::ro, nb::c_contig, nb::device::cpu>;

template <class Action>
auto locked(Net& net, Action action) {
  const nb::gil_scoped_release release;
  const std::lock_guard lock(net.mutex());
  return action();
}

// A blob, and the net that has to be told when someone looks at it.
struct BlobHandle {
  std::shared_ptr<Net> net;
  BlobPtr blob;
  bool is_parameter;

  // The array keeps its memory alive through any reshape, and after the net is gone.
  FloatView view(const BufferPtr& (Blob::*side)() const) const {
    std::vector<size_t> shape;
    auto* const memory = new std::shared_ptr<void>;
    const nb::capsule owner(
        memory, [](void* p) noexcept { delete static_cast<std::shared_ptr<void>*>(p); });
    locked(*net, [&] {
      const BufferPtr& buffer = (*blob.*side)();
      if (buffer->hidden()) net->reveal(buffer);
      *memory = buffer->lend();
      shape.assign(blob->shape().begin(), blob->shape().end());
    });
    return {memory->get(), shape.size(), shape.data(), owner};
  }

  Index legacy_size(int axis) const {
    require(blob->shape().axes() <= 4, "num, channels, height and width need at most 4 axes");
    return blob->shape().size_or_one(axis);
  }

  void reshape(const nb::args& sizes) const {
    const Shape shape = nb::cast<std::vector<Index>>(sizes);
    if (shape == blob->shape()) return;
    require(!is_parameter, "a parameter keeps the shape that its layer gave it, ", blob->shape());
    locked(*net, [&] { blob->reshape(shape); });
  }
};

std::vector<BlobHandle> handles(const std::shared_ptr<Net>& net, const Blobs& blobs,
                                bool parameters) {
  std::vector<BlobHandle> result;
  for (const BlobPtr& blob : blobs) result.push_back({net, blob, parameters});
  return result;
}

std::vector<std::pair<std::string, double>> pairs(const std::vector<WaveTime>& times) {
  std::vector<std::pair<std::string, double>> result;
  for (const auto& [steps, seconds] : times) result.emplace_back(steps, seconds);
  return result;
}

using RecordArrays = std::pair<HostArray<>, HostArray<float>>;
using PythonReader = std::function<RecordArrays(const std::vector<Index>&)>;

void bind_descriptions(nb::module_& m) {
  using PythonValue = std::variant<Index, double, std::string, const Params*>;
  nb::class_<Params>(m, "Params")
      .def(
          "__init__",
          [](Params* self, const std::map<std::string, std::vector<PythonValue>>& given,
             const Params* defaults) {
            Params::Fields fields;
            for (const auto& [name, values] : given) {
              auto& converted = fields[name];
              for (const PythonValue& value : values) {
                std::visit(
                    [&](const auto& v) {
                      if constexpr (requires { *v; }) {
                        converted.emplace_back(*v);
                      } else {
                        converted.emplace_back(v);
                      }
                    },
                    value);
              }
            }
            new (self) Params(std::move(fields), defaults);
          },
          "fields"_a, "defaults"_a.none());

  nb::enum_<ColourOrder>(m, "ColourOrder")
      .value("RGB", ColourOrder::kRgb)
      .value("BGR", ColourOrder::kBgr)
      .value("UNKNOWN", ColourOrder::kUnknown);

  nb::class_<Records>(m, "Records", nb::is_weak_referenceable())
      .def(
          "__init__",
          [](Records* self, Index count, std::vector<Index> shape, bool floats, ColourOrder colour,
             PythonReader read) {
            new (self) Records{count, std::move(shape), floats, colour, {}};
            self->read = [read, bytes = size_t(self->record_bytes())](
                             const std::vector<Index>& indices, void* pixels, float* labels) {
              const nb::gil_scoped_acquire acquire;
              const auto [images, numbers] = read(indices);
              require(images.nbytes() == bytes * indices.size() && numbers.size() == indices.size(),
                      "a data source returned records of the wrong size");
              std::memcpy(pixels, images.data(), images.nbytes());
              std::memcpy(labels, numbers.data(), numbers.nbytes());
            };
          },
          "count"_a, "shape"_a, "floats"_a, "colour"_a, "read"_a)
      .def_prop_ro("shape", [](const Records& self) { return std::vector<Index>(self.shape); })
      .def("make_resident", &Records::make_resident);

  nb::class_<LayerSpec>(m, "LayerSpec")
      .def(nb::init<Params, std::string>(), "params"_a, "place"_a)
      .def_rw("records", &LayerSpec::records)
      .def_rw("mean_image", &LayerSpec::mean_image)
      .def_rw("passes_at_once", &LayerSpec::passes_at_once);
  m.def("layer_types", layer_types);
}

void bind_backends(nb::module_& m) {
  nb::class_<Backend>(m, "Backend")
      .def_prop_ro("is_gpu", &Backend::is_gpu)
      .def_prop_ro("name", &Backend::name);
  nb::class_<GpuProperties>(m, "GpuProperties")
      .def(nb::init<std::string, int, int, Index>(), "name"_a, "architecture"_a,
           "multiprocessors"_a, "memory_bytes"_a)
      .def_ro("name", &GpuProperties::name)
      .def_ro("architecture", &GpuProperties::architecture)
      .def_ro("multiprocessors", &GpuProperties::multiprocessors)
      .def_ro("memory_bytes", &GpuProperties::memory_bytes);

  using PythonCompiler = std::function<std::vector<nb::bytes>(const std::vector<std::string>&)>;
  m.def(
      "cuda_backend",
      [](int ordinal, GpuProperties target, bool tf32, PythonCompiler compile) {
        const KernelCompiler compiler = [compile](const std::vector<std::string>& sources) {
          const nb::gil_scoped_acquire acquire;
          std::vector<std::string> images;
          for (const nb::bytes& image : compile(sources))
            images.emplace_back(image.c_str(), image.size());
          return images;
        };
        const GpuOptions options{target, tf32, compiler};
        return ordinal < 0 ? cuda_compile_only_backend(options) : cuda_backend(ordinal, options);
      },
      "ordinal"_a, "target"_a, "tf32"_a, "compile"_a,
      "With a negative ordinal, the backend compiles its kernels but runs nothing.");
  m.def("cpu_backend", cpu_backend);
  m.def("cpu_threads", cpu_threads);
  m.def("set_cpu_threads", set_cpu_threads);
  m.def("list_gpus", list_gpus);
}

void bind_blob(nb::module_& m) {
  const auto size = [](int axis) {
    return [axis](const BlobHandle& self) { return self.legacy_size(axis); };
  };
  nb::class_<BlobHandle>(m, "Blob", "An array of float32 and its gradient.")
      .def_prop_ro(
          "data", [](const BlobHandle& self) { return self.view(&Blob::data); },
          nb::rv_policy::reference)
      .def_prop_ro(
          "diff", [](const BlobHandle& self) { return self.view(&Blob::diff); },
          nb::rv_policy::reference)
      .def_prop_ro("shape",
                   [](const BlobHandle& self) {
                     const std::vector<Index>& sizes = self.blob->shape();
                     return nb::typed<nb::tuple, Index, nb::ellipsis>(nb::tuple(nb::cast(sizes)));
                   })
      .def_prop_ro("count", [](const BlobHandle& self) { return self.blob->count(); })
      .def_prop_ro("num", size(0))
      .def_prop_ro("channels", size(1))
      .def_prop_ro("height", size(2))
      .def_prop_ro("width", size(3))
      .def("reshape", &BlobHandle::reshape);
}

void bind_net(nb::module_& m) {
  nb::class_<Net::Wiring>(m, "Wiring")
      .def_ro("bottom", &Net::Wiring::bottom)
      .def_ro("top", &Net::Wiring::top)
      .def_ro("loss_weights", &Net::Wiring::loss_weights)
      .def_ro("needs_backward", &Net::Wiring::needs_backward);

  using NetPtr = std::shared_ptr<Net>;
  nb::class_<Net>(m, "Net")
      .def(
          "__init__",
          [](Net* self, std::vector<LayerSpec> specs, bool training, bool force_backward,
             BackendPtr backend, UInt64 seed, bool optimise) {
            const nb::gil_scoped_release release;
            new (self) Net(std::move(specs), {training ? Phase::kTrain : Phase::kTest,
                                              force_backward, std::move(backend), seed, optimise});
          },
          "specs"_a, "training"_a, "force_backward"_a, "backend"_a, "seed"_a, "optimise"_a)
      .def_prop_ro("backend", &Net::backend)
      .def_prop_ro("wiring", &Net::wiring, nb::rv_policy::copy)
      .def_prop_ro("blob_names", &Net::blob_names)
      .def_prop_ro("outputs", &Net::outputs)
      .def("blobs", [](const NetPtr& net) { return handles(net, net->blobs(), false); })
      .def("parameters",
           [](const NetPtr& net, int layer) {
             return handles(net, net->layers().at(layer)->blobs(), true);
           })
      .def("reshape", [](Net& net) { locked(net, [&] { net.executor(); }); })
      .def("forward",
           [](Net& net, int first, int last) { locked(net, [&] { net.forward(first, last); }); })
      .def("backward",
           [](Net& net, int first, int last) { locked(net, [&] { net.backward(first, last); }); })
      .def("evaluate",
           [](Net& net, Index passes) { return locked(net, [&] { return net.evaluate(passes); }); })
      .def("clear_gradients", [](Net& net) { locked(net, [&] { net.clear_gradients(); }); })
      .def("share_weights",
           [](Net& net, int layer, const Net& other, int other_layer) {
             locked(net, [&] { net.share_weights(layer, *other.layers().at(other_layer)); });
           })
      .def("cursors",
           [](Net& net) {
             std::map<std::string, std::pair<UInt64, Int64>> cursors;
             locked(net, [&] {
               for (const LayerPtr& layer : net.layers()) {
                 if (!layer->cursor()) continue;
                 const Cursor* const cursor = layer->cursor()->read<Cursor>();
                 cursors[layer->name()] = {cursor->seed, cursor->passes};
               }
             });
             return cursors;
           })
      .def("set_cursors",
           [](Net& net, const std::map<std::string, std::pair<UInt64, Int64>>& cursors) {
             locked(net, [&] {
               for (const LayerPtr& layer : net.layers()) {
                 const auto saved = cursors.find(layer->name());
                 if (!layer->cursor() || saved == cursors.end()) continue;
                 const auto [seed, passes] = saved->second;
                 require(passes >= 0 && passes < Shape::kMaxCount, "the saved position of layer \"",
                         layer->name(), "\" is damaged");
                 *layer->cursor()->write<Cursor>() = {seed, passes};
               }
             });
           });
}

void bind_solver(nb::module_& m) {
  nb::class_<Solver>(m, "Solver")
      .def(nb::init<std::shared_ptr<Net>, Params>(), "net"_a, "params"_a)
      .def_ro_static("MOST_ITERATIONS_PER_RUN", &Solver::kMostIterationsPerRun)
      .def_rw("iteration", &Solver::iteration)
      .def("history",
           [](const Solver& solver) { return handles(solver.net(), solver.history(), true); })
      .def("run",
           [](Solver& solver, const std::vector<float>& rates) {
             return locked(*solver.net(), [&] { return solver.run(rates); });
           })
      .def("profile", [](Solver& solver) {
        return pairs(locked(*solver.net(), [&] { return solver.profile(); }));
      });
}

}  // namespace
}  // namespace caffe

NB_MODULE(_core, m) {
  nb::set_leak_warnings(false);  // scripts keep their nets until the interpreter exits
  nb::exception<caffe::Error>(m, "Error", PyExc_RuntimeError).attr("__module__") = "caffe";
  caffe::bind_descriptions(m);
  caffe::bind_backends(m);
  caffe::bind_blob(m);
  caffe::bind_net(m);
  caffe::bind_solver(m);
}
