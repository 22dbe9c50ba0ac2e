#include <algorithm>
#include <cstring>

#include "python/bindings.hpp"

namespace caffe {
namespace {

template <class... T>
using HostArray = nb::ndarray<T..., nb::ro, nb::c_contig, nb::device::cpu>;
using PythonReader = std::function<std::pair<HostArray<>, HostArray<float>>(const Records::Picks&,
                                                                            const Records::Picks&)>;

// The reader has checked that the records have the shape that the layer expects.
Records::Reader copying(PythonReader read) {
  return
      [read](const Records::Picks& picks, const Records::Picks& next, void* pixels, float* labels) {
        const nb::gil_scoped_acquire acquire;
        const auto [images, numbers] = read(picks, next);
        std::memcpy(pixels, images.data(), images.nbytes());
        std::memcpy(labels, numbers.data(), numbers.nbytes());
      };
}

nb::bytes bytes_of_record(const Records& records, Index index) {
  require(index >= 0 && index < records.count && !records.shape_of, "cannot read record ", index);
  const Index size = records.bytes_of(records.shape), floats = records.label_floats();
  std::vector<char> pixels(size);
  std::vector<float> labels(floats + 1);
  if (records.pixels) {
    std::copy_n(records.pixels->read<char>() + index * size, size, pixels.data());
    std::copy_n(records.labels->read() + index * floats, floats, labels.data());
  } else {
    records.read({{index, 0}}, {}, pixels.data(), labels.data());
  }
  const char* const rest = reinterpret_cast<const char*>(labels.data());
  pixels.insert(pixels.end(), rest, rest + 4 * floats);
  return nb::bytes(pixels.data(), pixels.size());
}

using Shapes = std::vector<std::vector<Index>>;
using Handles = std::vector<BlobHandle>;
using AddBlob = std::function<BlobHandle(std::vector<Index>)>;

void set_host(LayerSpec& spec, BackendPtr backend,
              std::function<void(Handles, Handles, AddBlob)> setup, std::function<void()> reshape) {
  spec.host.reshape = std::move(reshape);
  spec.host.setup = [backend, setup](Layer& layer, const Blobs& bottom, const Blobs& top) {
    setup(handles(bottom, {{}, backend}), handles(top, {{}, backend}),
          [&](std::vector<Index> shape) {
            layer.add_blob(shape);
            return BlobHandle{layer.blobs().back(), backend};
          });
  };
}

}  // namespace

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

  nb::class_<Records>(m, "Records", nb::is_weak_referenceable(), nb::dynamic_attr())
      .def(
          "__init__",
          [](Records* self, Index count, std::vector<Index> shape, bool floats, ColourOrder colour,
             PythonReader read) {
            new (self) Records{count, std::move(shape), floats, colour, copying(std::move(read))};
          },
          "count"_a, "shape"_a, "floats"_a, "colour"_a, "read"_a,
          nb::sig(
              "def __init__(self, count: int, shape: collections.abc.Sequence[int], floats: bool, "
              "colour: ColourOrder, read: collections.abc.Callable[..., object]) -> None"))
      .def_prop_ro("shape", [](const Records& self) { return std::vector<Index>(self.shape); })
      .def_ro("colour", &Records::colour)
      .def_rw("sorted_by_class", &Records::sorted_by_class)
      .def_rw("white", &Records::white)
      .def_prop_rw(
          "others",
          [](const Records& self) { return Shapes(self.others.begin(), self.others.end()); },
          [](Records& self, const Shapes& shapes) {
            self.others.assign(shapes.begin(), shapes.end());
          })
      .def_rw("shape_of", &Records::shape_of)
      .def_prop_ro("is_resident", [](const Records& self) { return bool(self.pixels); })
      .def("bytes_of_record", bytes_of_record)
      .def("make_resident", &Records::make_resident);

  nb::class_<LayerSpec>(m, "LayerSpec")
      .def(nb::init<Params, std::string>(), "params"_a, "place"_a)
      .def_rw("records", &LayerSpec::records)
      .def_rw("file_values", &LayerSpec::file_values)
      .def_rw("passes_at_once", &LayerSpec::passes_at_once)
      .def_prop_ro("has_varying_records",
                   [](const LayerSpec& spec) { return spec.records && spec.records->shape_of; })
      .def_prop_ro("record_count",
                   [](const LayerSpec& spec) { return spec.records ? spec.records->count : 0; })
      .def("set_host", set_host, "backend"_a, "setup"_a, "reshape"_a);
  nb::class_<TypeTraits>(m, "TypeTraits")
      .def_ro("keeps_positions", &TypeTraits::keeps_positions)
      .def_ro("keeps_channel_order", &TypeTraits::keeps_channel_order)
      .def_ro("shares_data", &TypeTraits::shares_data);
  m.def("layer_types", layer_types);
  m.def("traits_of_type", traits_of_type);
}

}  // namespace caffe
