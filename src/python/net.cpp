#include "net/solver.hpp"
#include "python/bindings.hpp"

namespace caffe {
namespace {

std::vector<std::pair<std::string, double>> pairs(const std::vector<StageTime>& times) {
  std::vector<std::pair<std::string, double>> result;
  for (const auto& [steps, seconds] : times) result.emplace_back(steps, seconds);
  return result;
}

void require_layers(const Net& net, int first, int last) {
  const int count = int(net.layers().size());
  require(min(first, last) >= 0 && max(first, last) < count, "the net has layers 0 to ", count - 1);
}

// `wanted` are the blobs that will be looked at afterwards.
void forward(Net& net, int first, int last, const std::vector<int>& wanted) {
  require_layers(net, first, last);
  locked(net, [&] {
    for (const int blob : wanted) net.expect(blob, Net::Side::kData);
    if (first <= last) net.forward(first, last);
  });
}

void backward(Net& net, int first, int last, const std::vector<int>& wanted, bool learns) {
  require_layers(net, first, last);
  locked(net, [&] {
    for (const int blob : wanted) net.expect(blob, Net::Side::kDiff);
    if (first >= last) net.backward(first, last, learns);
  });
}

using Cursors = std::map<int, std::pair<UInt64, Int64>>;

Cursors cursors(Net& net) {
  return locked(net, [&] {
    Cursors result;
    for (int l = 0; l < std::ssize(net.layers()); ++l) {
      const BufferPtr& buffer = net.layers()[l]->cursor();
      if (buffer) result[l] = {buffer->read<Cursor>()->seed, buffer->read<Cursor>()->passes};
    }
    return result;
  });
}

void set_cursors(Net& net, const Cursors& saved) {
  locked(net, [&] {
    for (const auto& [index, cursor] : saved) {
      const Layer& layer = *net.layers().at(index);
      require(cursor.second >= 0 && cursor.second < Shape::kMaxCount,
              "the saved position of layer \"", layer.name(), "\" is damaged");
      if (!layer.cursor()) continue;
      Cursor& own = *layer.cursor()->write<Cursor>();
      std::tie(own.seed, own.passes) = cursor;
    }
  });
}

void take_part(Net& net, Int64 part, Int64 parts) {
  locked(net, [&] {
    for (const LayerPtr& layer : net.layers()) {
      if (!layer->cursor()) continue;
      Cursor& own = *layer->cursor()->write<Cursor>();
      own.parts_before = part, own.parts_after = parts - 1 - part;
    }
  });
}

// The view is for DLPack, and does not keep its memory alive.
using TakeView = std::function<void(nb::object view)>;

void join(Solver& solver, int count, const std::vector<int>& statistics, TakeView start_sum,
          std::function<void()> finish_sums, TakeView average) {
  const auto show = [backend = solver.net()->backend()](const TakeView& take, float* values,
                                                        Index size) {
    const nb::gil_scoped_acquire acquire;
    const int device = backend->is_gpu() ? nb::device::cuda::value : nb::device::cpu::value;
    nb::ndarray<nb::array_api, float> view(values, {size_t(size)}, {}, {}, nb::dtype<float>(),
                                           device, backend->ordinal());
    take(view.cast(nb::rv_policy::reference));
  };
  const auto workers = std::make_shared<Workers>(
      Workers{.count = count,
              .start_sum = std::bind_front(show, std::move(start_sum)),
              .finish_sums = std::move(finish_sums),
              .average = [show, average](float* value) { show(average, value, 1); }});
  locked(*solver.net(), [&] { solver.join(workers, statistics); });
}

nb::bytes state(Net& net, int layer) {
  std::string bytes;
  locked(net, [&] {
    for (const BufferPtr& buffer : net.layers().at(layer)->state())
      bytes.append(buffer->read<char>(), buffer->bytes());
  });
  return nb::bytes(bytes.data(), bytes.size());
}

// The caller has checked the size.
void set_state(Net& net, int layer, const nb::bytes& saved) {
  const char* from = saved.c_str();
  locked(net, [&] {
    for (const BufferPtr& buffer : net.layers().at(layer)->state()) {
      std::copy_n(from, buffer->bytes(), buffer->overwrite<char>());
      from += buffer->bytes();
    }
  });
}

}  // namespace

void bind_net(nb::module_& m) {
  nb::class_<Net::Wiring>(m, "Wiring")
      .def_ro("bottom", &Net::Wiring::bottom)
      .def_ro("top", &Net::Wiring::top)
      .def_ro("loss_weights", &Net::Wiring::loss_weights)
      .def_ro("propagates", &Net::Wiring::propagates)
      .def_ro("learnables", &Net::Wiring::learnables)
      .def_ro("sizes_vary", &Net::Wiring::sizes_vary)
      .def_ro("needs_backward", &Net::Wiring::needs_backward);

  nb::class_<Explanation>(m, "Explanation")
      .def_ro("passes", &Explanation::passes)
      .def_ro("kernels", &Explanation::kernels, nb::rv_policy::copy);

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
      .def_prop_ro("gpu_ordinal", [](const Net& net) { return net.backend()->ordinal(); })
      .def_prop_ro("wiring", &Net::wiring, nb::rv_policy::copy)
      .def_prop_ro("blob_names", &Net::blob_names)
      .def_prop_ro("outputs", &Net::outputs)
      .def_prop_ro("lr_mults",
                   [](const Net& net) {
                     std::vector<float> rates;
                     for (const Learnable& learnable : net.learnables())
                       rates.push_back(learnable.lr_mult);
                     return rates;
                   })
      .def("blobs",
           [](const NetPtr& net) {
             std::vector<BlobHandle> blobs = handles(net->blobs(), {{}, net->backend(), net});
             for (size_t i = 0; i < blobs.size(); ++i) blobs[i].index = int(i);
             return blobs;
           })
      .def("parameters",
           [](const NetPtr& net, int layer) {
             return handles(net->layers().at(layer)->blobs(), {{}, net->backend(), net});
           })
      .def("reshape", [](Net& net) { locked(net, [&] { net.reshape(); }); })
      .def("reshape_splits_before",
           [](Net& net, int first, int last) {
             locked(net, [&] { net.reshape_splits_before(first, last); });
           })
      .def("forward", forward)
      .def("backward", backward)
      .def("sum_outputs",
           [](Net& net, Index passes, bool continues) {
             return locked(net, [&] { return net.sum_outputs(passes, continues); });
           })
      .def("clear_gradients", [](Net& net) { locked(net, [&] { net.clear_gradients(); }); })
      .def("share_weights",
           [](Net& net, int layer, int index, const BlobHandle& owner) {
             locked(net, [&] { net.share_weights(layer, index, *owner.blob); });
           })
      .def("rewind", [](Net& net, Index passes) { locked(net, [&] { net.rewind(passes); }); })
      .def("explain", [](Net& net) { return locked(net, [&] { return net.runtime().explain(); }); })
      .def("cursors", cursors)
      .def("set_cursors", set_cursors)
      .def("take_part", take_part)
      .def("state", state)
      .def("set_state", set_state);

  nb::class_<Solver>(m, "Solver")
      .def(nb::init<std::shared_ptr<Net>, Params>(), "net"_a, "params"_a)
      .def_ro_static("MOST_ITERATIONS_PER_RUN", &Solver::kMostIterationsPerRun)
      .def_rw("iteration", &Solver::iteration)
      .def("history",
           [](const Solver& solver) {
             return handles(solver.history(), {{}, solver.net()->backend(), solver.net()});
           })
      .def("averages",
           [](const Solver& solver) {
             return handles(solver.averages(), {{}, solver.net()->backend(), solver.net()});
           })
      .def("join", join, "count"_a, "statistics"_a, "start_sum"_a, "finish_sums"_a, "average"_a)
      .def("bucket_sizes",
           [](const Solver& solver) {
             return solver.exchanged() ? solver.exchanged()->bucket_sizes() : std::vector<Index>();
           })
      .def(
          "read_ahead",
          [](Solver& solver) { return locked(*solver.net(), [&] { return solver.read_ahead(); }); })
      .def("exchange", [](Solver& solver) { locked(*solver.net(), [&] { solver.exchange(); }); })
      .def("run",
           [](Solver& solver, const std::vector<float>& rates) {
             return locked(*solver.net(), [&] { return solver.run(rates); });
           })
      .def("apply_update",
           [](Solver& solver, const std::vector<float>& rates) {
             locked(*solver.net(), [&] { solver.apply_update(rates); });
           })
      .def("profile", [](Solver& solver) {
        return pairs(locked(*solver.net(), [&] { return solver.profile(); }));
      });
}

}  // namespace caffe
