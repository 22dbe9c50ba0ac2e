#include "python/bindings.hpp"

namespace caffe {
namespace {

using Side = Net::Side;

template <class Action>
void with_blob(const BlobHandle& handle, Action action) {
  handle.net ? locked(*handle.net, action) : action();
}

// The array keeps its memory alive through any reshape, and after the net is gone.
template <class Framework, Side side>
nb::ndarray<Framework, float> view(const BlobHandle& handle) {
  const bool on_gpu = std::is_same_v<Framework, nb::array_api> && handle.backend->is_gpu();
  std::vector<size_t> shape;
  auto* const memory = new std::shared_ptr<void>;
  const nb::capsule owner(memory,
                          [](void* p) noexcept { delete static_cast<std::shared_ptr<void>*>(p); });
  with_blob(handle, [&] {
    if (handle.index >= 0) handle.net->expose(handle.index, side);
    const BufferPtr& buffer = side == Side::kData ? handle.blob->data() : handle.blob->diff();
    *memory = on_gpu ? buffer->lend(handle.backend) : buffer->lend();
    shape.assign(handle.blob->shape().begin(), handle.blob->shape().end());
  });
  return {memory->get(),
          shape.size(),
          shape.data(),
          owner,
          nullptr,
          nb::dtype<float>(),
          on_gpu ? nb::device::cuda::value : nb::device::cpu::value,
          handle.backend->ordinal() * on_gpu};
}

// Unlike a view, it costs later passes nothing, and shows the values only until the next one.
nb::ndarray<nb::numpy, const float> read(const BlobHandle& handle, bool diff) {
  auto* const buffer = new BufferPtr;
  const nb::capsule owner(buffer, [](void* p) noexcept { delete static_cast<BufferPtr*>(p); });
  std::vector<size_t> shape;
  const float* values = nullptr;
  with_blob(handle, [&] {
    if (handle.index >= 0) handle.net->expose(handle.index, diff ? Side::kDiff : Side::kData);
    *buffer = diff ? handle.blob->diff() : handle.blob->data();
    values = (*buffer)->read();
    shape.assign(handle.blob->shape().begin(), handle.blob->shape().end());
  });
  return {values, shape.size(), shape.data(), owner};
}

template <Side side>
void assign(nb::handle blob, nb::handle values) {
  blob.attr(side == Side::kData ? "data" : "diff")[nb::ellipsis()] = values;
}

template <int Axis>
Index old_size(const BlobHandle& handle) {
  require(handle.blob->shape().axes() <= 4, "num, channels, height and width need at most 4 axes");
  return handle.blob->shape().size_or_one(Axis);
}

void reshape(const BlobHandle& handle, const nb::args& sizes) {
  const Shape shape = nb::cast<std::vector<Index>>(sizes);
  if (shape == handle.blob->shape() && handle.blob->is_shaped()) return;
  if (!handle.net) return handle.blob->reshape(shape);
  require(handle.index >= 0, "a parameter keeps the shape that its layer gave it, ",
          handle.blob->shape());
  locked(*handle.net, [&] { handle.net->reshape_blob(handle.index, shape); });
}

// The Blob exports its data as the object in device_data would.
auto delegate(const char* method) {
  return [method](nb::handle self, const nb::kwargs& options) {
    return self.attr("device_data").attr(method)(**options);
  };
}

}  // namespace

std::vector<BlobHandle> handles(const Blobs& blobs, const BlobHandle& like) {
  std::vector<BlobHandle> result(blobs.size(), like);
  for (size_t i = 0; i < blobs.size(); ++i) result[i].blob = blobs[i];
  return result;
}

void bind_blob(nb::module_& m) {
  constexpr auto kShared = nb::rv_policy::reference;
  nb::class_<BlobHandle>(m, "Blob", "An array of float32 and its gradient.")
      .def_prop_rw("data", view<nb::numpy, Side::kData>, assign<Side::kData>, kShared)
      .def_prop_rw("diff", view<nb::numpy, Side::kDiff>, assign<Side::kDiff>, kShared)
      .def("read", read, "diff"_a = false, kShared)
      .def_prop_ro("device_data", view<nb::array_api, Side::kData>, kShared,
                   nb::sig("def device_data(self) -> typing.Any"))
      .def_prop_ro("device_diff", view<nb::array_api, Side::kDiff>, kShared,
                   nb::sig("def device_diff(self) -> typing.Any"))
      .def("__dlpack__", delegate("__dlpack__"),
           nb::sig("def __dlpack__(self, **options: object) -> typing.Any"))
      .def("__dlpack_device__", delegate("__dlpack_device__"),
           nb::sig("def __dlpack_device__(self) -> tuple[int, int]"))
      .def_prop_ro("shape",
                   [](const BlobHandle& self) {
                     const std::vector<Index>& sizes = self.blob->shape();
                     return nb::typed<nb::tuple, Index, nb::ellipsis>(nb::tuple(nb::cast(sizes)));
                   })
      .def_prop_ro("shape_before_flatten",
                   [](const BlobHandle& self) {
                     return std::vector<Index>(self.blob->shape_before_flatten());
                   })
      .def_prop_ro("is_shaped", [](const BlobHandle& self) { return self.blob->is_shaped(); })
      .def_prop_ro("count", [](const BlobHandle& self) { return self.blob->count(); })
      .def_prop_ro("num", old_size<0>)
      .def_prop_ro("channels", old_size<1>)
      .def_prop_ro("height", old_size<2>)
      .def_prop_ro("width", old_size<3>)
      .def("__repr__",
           [](const BlobHandle& self) {
             return text("<caffe.Blob of shape ", self.blob->shape(), '>');
           })
      .def("reshape", reshape, nb::sig("def reshape(self, *sizes: int) -> None"));
  m.def(
      "blob_like",
      [](const BlobHandle& other) {
        return BlobHandle{std::make_shared<Blob>(other.blob->shape()), other.backend};
      },
      "A blob of the same shape that belongs to no net.");
}

}  // namespace caffe
