#include "caffe/channelwise.hpp"
#include "caffe/kernel/window.hpp"

namespace caffe {

// Caffe divides an average by its window clipped to the padded image. Only the last window can be
// clipped, and it can be empty.
struct AxisWeights {
  Index last;
  float usual, of_last;

  static CAFFE_INLINE AxisWeights of(const Axis& axis) {
    const Index last = axis.output - 1;
    const Index span = min(axis.kernel, axis.input + 2 * axis.pad - last * axis.stride);
    return {last, 1.f / float(axis.kernel), 1.f / float(max(span, 1))};
  }
  CAFFE_INLINE float at(Index output) const { return output == last ? of_last : usual; }
};

struct PoolWindow {
  using ColumnWeights = AxisWeights;
  Axis rows, columns;

  // A global pool's window follows its input.
  CAFFE_INLINE Role role_of(int field) const {
    return (field == 0 ? rows : columns).is_one_window() ? Role::kOnlySizes : Role::kSize;
  }

  // Calls visit(y, x) over two ranges. The fixed bounds let a GPU issue all loads at once.
  template <class Visit>
  static CAFFE_INLINE void each(Range ys, Range xs, [[maybe_unused]] Index most_rows,
                                [[maybe_unused]] Index most_columns, Visit visit) {
#ifdef CAFFE_DEVICE_CODE
    if (most_rows * most_columns <= 16) {
      CAFFE_UNROLL
      for (Index i = 0; i < most_rows * most_columns; ++i) {
        const Index y = i / most_columns, x = i % most_columns;
        if (y < ys.count && x < xs.count) visit(ys.first + y, xs.first + x);
      }
      return;
    }
#endif
    for (Index y = ys.first; y < ys.first + ys.count; ++y) {
      for (Index x = xs.first; x < xs.first + xs.count; ++x) visit(y, x);
    }
  }

  template <class Visit>
  CAFFE_INLINE void each_input(Index y, Index x, Visit visit) const {
    each(rows.inputs_of(y), columns.inputs_of(x), rows.kernel, columns.kernel, visit);
  }

  template <class Visit>
  CAFFE_INLINE void each_output(Index y, Index x, Visit visit) const {
    each(rows.outputs_of(y), columns.outputs_of(x), ceil_div(rows.kernel, rows.stride),
         ceil_div(columns.kernel, columns.stride), visit);
  }

  CAFFE_INLINE Index input(Index y, Index x) const { return y * columns.input + x; }
  CAFFE_INLINE Index output(Index y, Index x) const { return y * columns.output + x; }
  CAFFE_INLINE ColumnWeights column_weights() const { return AxisWeights::of(columns); }
};

// The same for a volume: its rows are planes, and its columns are the pixels of a plane.
struct VolumeWindow {
  Axis rows;
  PoolWindow plane;

  struct ColumnWeights {
    AxisWeights rows, columns;

    CAFFE_INLINE float at(Index pixel) const {
      const Index width = columns.last + 1, row = quotient(pixel, width);
      return rows.at(row) * columns.at(pixel - row * width);
    }
  };

  template <class Visit>
  CAFFE_INLINE void each_input(Index z, Index pixel, Visit visit) const {
    const Range planes = rows.inputs_of(z);
    const Index y = quotient(pixel, plane.columns.output), x = pixel - y * plane.columns.output;
    for (Index k = planes.first; k < planes.first + planes.count; ++k)
      plane.each_input(y, x, [&](Index i, Index j) { visit(k, plane.input(i, j)); });
  }

  template <class Visit>
  CAFFE_INLINE void each_output(Index z, Index pixel, Visit visit) const {
    const Range planes = rows.outputs_of(z);
    const Index y = quotient(pixel, plane.columns.input), x = pixel - y * plane.columns.input;
    for (Index k = planes.first; k < planes.first + planes.count; ++k)
      plane.each_output(y, x, [&](Index i, Index j) { visit(k, plane.output(i, j)); });
  }

  CAFFE_INLINE Index input(Index z, Index pixel) const {
    return plane.input(z * plane.rows.input, pixel);
  }
  CAFFE_INLINE Index output(Index z, Index pixel) const {
    return plane.output(z * plane.rows.output, pixel);
  }
  CAFFE_INLINE ColumnWeights column_weights() const {
    return {AxisWeights::of(plane.rows), plane.column_weights()};
  }
};

template <class Windows>
struct AveragePool {
  CAFFE_KERNEL;
  Windows window;
  AxisWeights row_weights;
  typename Windows::ColumnWeights column_weights;
  Input from;
  Epilogue to;

  template <int L>
  CAFFE_INLINE void at(Index n, Index y, Index x, Index c) const {
    Pack<L> total{};
    window.each_input(
        y, x, [&](Index i, Index j) { total = total + from.load<L>(n, window.input(i, j), c); });
    to.store(n, window.output(y, x), c, total * (row_weights.at(y) * column_weights.at(x)));
  }
};

struct StoreItemMeans {
  CAFFE_KERNEL;
  Index channels;
  float weight;
  float* means;
  CAFFE_INLINE void operator()(Index item, Index c, float total) const {
    means[item * channels + c] = total * weight;
  }
};

// Each item is a sum of its own.
struct PixelsOfItem {
  CAFFE_KERNEL;
  Input from;

  template <int L>
  CAFFE_INLINE Pack<L> at(Index item, Index, Index pixel, Index c) const {
    return from.load<L>(item, pixel, c);
  }
};

template <class Windows>
struct AveragePoolGradient {
  CAFFE_KERNEL;
  Windows window;
  AxisWeights row_weights;
  typename Windows::ColumnWeights column_weights;
  Input from;
  Epilogue to;

  template <int L>
  CAFFE_INLINE void at(Index n, Index y, Index x, Index c) const {
    Pack<L> total{};
    window.each_output(y, x, [&](Index i, Index j) {
      total = total +
              from.load<L>(n, window.output(i, j), c) * (row_weights.at(i) * column_weights.at(j));
    });
    to.store(n, window.input(y, x), c, total);
  }
};

// Keeps the first maximum and its pixel index. An empty window gives 0 and -1.
template <class Windows>
struct MaxPool {
  CAFFE_KERNEL;
  Windows window;
  bool by_norm;
  Input from;
  Epilogue to;
  Tensor<float> winners;

  template <int L>
  CAFFE_INLINE void at(Index n, Index y, Index x, Index c) const {
    Pack<L> best{}, best_key{}, winner = Pack<L>::all(-1);
    bool first = true;
    window.each_input(y, x, [&](Index i, Index j) {
      const Pack<L> value = from.load<L>(n, window.input(i, j), c);
      const Pack<L> key = (by_norm ? squared_norm(value) : value) + 0.f;  // -0 ties with 0
      const Pack<L> margin = first ? Pack<L>::all(-1) : best_key - key;
      best = where_negative(margin, value, best);
      best_key = where_negative(margin, key, best_key);
      winner = where_negative(margin, Pack<L>::all(float(window.input(i, j))), winner);
      first = false;
    });
    to.store(n, window.output(y, x), c, best);
    winners.store(n, window.output(y, x), c, winner);
  }
};

// Without a cursor, gives the mean of the draw instead. The values must not be negative.
template <class Windows>
struct StochasticPool {
  CAFFE_KERNEL;
  Windows window;
  const Cursor* cursor;
  Index items;
  Input from;
  Epilogue to;
  Tensor<float> winners;

  template <int L>
  CAFFE_INLINE void at(Index n, Index y, Index x, Index c) const {
    Pack<L> total{}, squares{}, chosen{}, winner = Pack<L>::all(-1);
    window.each_input(y, x, [&](Index i, Index j) {
      const Pack<L> value = from.load<L>(n, window.input(i, j), c);
      total = total + value;
      squares = squares + value * value;
    });
    if (cursor) {
      const Random random = Random{cursor->seed}
                                .fork(cursor->passes)
                                .fork(cursor->in_batch(n, items))
                                .fork(window.output(y, x));
      Pack<L> left = total;
      CAFFE_UNROLL
      for (int lane = 0; lane < L; ++lane) left.lanes[lane] *= random.uniform(c + lane);
      window.each_input(y, x, [&](Index i, Index j) {
        const Pack<L> value = from.load<L>(n, window.input(i, j), c);
        chosen = where_negative(left, chosen, value);
        winner = where_negative(left, winner, Pack<L>::all(float(window.input(i, j))));
        left = left - value;
      });
    }
    to.store(n, window.output(y, x), c, cursor ? chosen : squares / (total + 1.17549435e-38f));
    winners.store(n, window.output(y, x), c, winner);
  }
};

template <class Windows>
struct MaxPoolGradient {
  CAFFE_KERNEL;
  Windows window;
  Input from, winners;
  Epilogue to;

  template <int L>
  CAFFE_INLINE void at(Index n, Index y, Index x, Index c) const {
    Pack<L> total{};
    window.each_output(y, x, [&](Index i, Index j) {
      const Index pixel = window.output(i, j);
      const Pack<L> miss = winners.load<L>(n, pixel, c) - float(window.input(y, x));
      total = total + where_negative(miss * miss - 0.5f, from.load<L>(n, pixel, c), Pack<L>{});
    });
    to.store(n, window.input(y, x), c, total);
  }
};

}  // namespace caffe

#ifndef CAFFE_DEVICE_CODE

#include <utility>

#include "caffe/error.hpp"
#include "caffe/ops/pool.hpp"

namespace caffe {
namespace {

Tensor<float> winners(const Ports& ports) {
  if (ports.top.size() > 1) return ports.top[1].write_data().tensor;
  Port workspace{ports.top[0].shape, ports.workspace, nullptr};
  workspace.data_channels_last = true;
  return workspace.write_data().tensor;
}

void record_average(Recorder& recorder, Sites sites, AveragePool<PoolWindow> pool) {
  // A large image with one window is worth sharing out.
  const Index pixels = pool.window.rows.input * pool.window.columns.input;
  const auto is_whole = [](const Axis& axis) { return axis.kernel == axis.input && axis.pad == 0; };
  if (is_whole(pool.window.rows) && is_whole(pool.window.columns) &&
      (pixels > 256 || recorder.any_size())) {
    float* const means = recorder.scratch(sites.items * sites.channels);
    sum_channels(recorder, 1, {sites.channels, pixels}, sites.items, PixelsOfItem{pool.from},
                 StoreItemMeans{sites.channels, 1 / float(pixels), means});
    return map_pixels(
        recorder, sites.items, {sites.channels, 1}, pool.to.tensor,
        Affine{{means, sites.channels, sites.channels, 1, 0}, nullptr, nullptr, nullptr, pool.to});
  }
  // A box filter can treat a channels-last row as one wide pixel, which fills a CPU's vectors.
  Axis& columns = pool.window.columns;
  Tensor<float>& to = pool.to.tensor;
  if (!recorder.backend()->is_gpu() && columns.stride == 1 && columns.pad == 0 &&
      pool.from.pixel_stride == sites.channels && to.pixel_stride == sites.channels &&
      pool.from.channel_stride == 1 && to.channel_stride == 1 &&
      pool.to.rectifier.kind == Rectifier::kNone && !pool.to.addend.data) {
    sites.channels *= std::exchange(sites.width, 1);
    pool.from.channels = to.channels = to.pixel_stride = sites.channels;
    columns.output = 1;
  }
  recorder.map_channels(sites, to, pool);
}

void record_average(Recorder& recorder, Sites sites, const AveragePool<VolumeWindow>& pool) {
  recorder.map_channels(sites, pool.to.tensor, pool);
}

using Method = Pool::Method;

template <class Windows>
void record_forward(Recorder& recorder, const Ports& ports, Method method, const Windows& window,
                    const BufferPtr& cursor) {
  const Input from = ports.bottom[0].read_data();
  const Epilogue to = ports.top[0].write_data();
  const Sites sites = ports.top[0].sites();
  if (method == Method::kAverage) {
    record_average(recorder, sites,
                   AveragePool<Windows>{window, AxisWeights::of(window.rows),
                                        window.column_weights(), from, to});
  } else if (method == Method::kRandomDraw || method == Method::kExpectedDraw) {
    Cursor* const place = recorder.use<Cursor>(cursor);
    recorder.map_channels(
        sites, to.tensor,
        StochasticPool<Windows>{window, place, sites.items, from, to, winners(ports)});
    if (place) recorder.map(1, AdvanceCursor{place});
  } else {
    const bool by_norm = method == Method::kLargestQuaternion;
    recorder.map_channels(sites, to.tensor,
                          MaxPool<Windows>{window, by_norm, from, to, winners(ports)});
  }
}

template <class Windows>
void record_backward(Recorder& recorder, const Ports& ports, Method method, const Windows& window) {
  if (!ports.bottom[0].wants_gradient) return;
  const Input from = ports.top[0].read_diff();
  const Epilogue to = ports.bottom[0].write_diff();
  const Sites sites = ports.bottom[0].sites();
  if (method == Method::kAverage) {
    recorder.map_channels(sites, to.tensor,
                          AveragePoolGradient<Windows>{window, AxisWeights::of(window.rows),
                                                       window.column_weights(), from, to});
  } else {
    recorder.map_channels(sites, to.tensor,
                          MaxPoolGradient<Windows>{window, from, winners(ports).readonly(), to});
  }
}

OperatorTraits traits_of(Method method, Index outputs) {
  return {.any_layout = true,
          .absorbs_rectifiers = true,
          .workspace = method == Method::kAverage ? 0 : outputs};
}

}  // namespace

Array<Axis, kSpatialAxes> fit_pooling(Method method, const Shape& input, const Shape& kernel,
                                      const Shape& stride, const Shape& pad, bool round_up) {
  // The position of each winner is kept as a float.
  require(method == Method::kAverage || input.count(2) <= 1 << 24,
          "this pooling takes images of up to 2^24 pixels");
  Array<Axis, kSpatialAxes> axes{};
  for (int a = 0; a < kernel.axes(); ++a) {
    require(pad[a] < kernel[a], "pad must be less than the kernel size");
    const Index room = input[2 + a] + 2 * pad[a] - kernel[a] + (round_up ? stride[a] - 1 : 0);
    require(room >= 0, "a window of ", kernel, " does not fit the bottom, of shape ", input);
    // With any padding, Caffe drops a last window that starts in it.
    const Index last = room / stride[a];
    const bool dropped = pad != Shape(pad.size(), 0) && last * stride[a] >= input[2 + a] + pad[a];
    axes[a] = Axis{input[2 + a], last + !dropped, kernel[a], stride[a], pad[a]};
  }
  return axes;
}

Pool::Pool(Method method, const Shape& input, const Shape& kernel, const Shape& stride,
           const Shape& pad, bool round_up)
    : method(method), planes(input.count(0, 2)) {
  const auto axes = fit_pooling(method, input, kernel, stride, pad, round_up);
  rows = axes[0], columns = axes[1];
}

OperatorTraits Pool::operator_traits() const {
  return traits_of(method, planes * rows.output * columns.output);
}

void Pool::forward(Recorder& recorder, const Ports& ports) const {
  record_forward(recorder, ports, method, PoolWindow{rows, columns}, cursor);
}

void Pool::backward(Recorder& recorder, const Ports& ports) const {
  record_backward(recorder, ports, method, PoolWindow{rows, columns});
}

OperatorTraits VolumePool::operator_traits() const {
  return traits_of(method_, volumes_ * axes_[0].output * axes_[1].output * axes_[2].output);
}

void VolumePool::forward(Recorder& recorder, const Ports& ports) const {
  record_forward(recorder, ports, method_, VolumeWindow{axes_[0], {axes_[1], axes_[2]}}, cursor_);
}

void VolumePool::backward(Recorder& recorder, const Ports& ports) const {
  record_backward(recorder, ports, method_, VolumeWindow{axes_[0], {axes_[1], axes_[2]}});
}

}  // namespace caffe

#endif
