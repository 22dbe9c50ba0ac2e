#include "core/window_tables.hpp"

#include <map>

namespace caffe {
namespace {

// The positions along one axis, by the taps that connect them.
using AxisClasses = std::map<std::vector<Index>, std::vector<Index>>;

AxisClasses classify(const Window& window, int axis) {
  AxisClasses classes;
  for (Index position = 0; position < window.target_size(axis); ++position) {
    Coordinates target{}, tap{};
    target[axis] = position;
    std::vector<Index> taps;
    const Range range = window.axes[axis].taps_of(position, window.transposed);
    for (Index i = 0; i < range.count; ++i) {
      tap[axis] = range.first + i * range.step;
      if (window.connects(window.origin(target), window.shift(tap), axis))
        taps.push_back(tap[axis]);
    }
    classes[taps].push_back(position);
  }
  return classes;
}

template <class Visit>
void each_combination(const std::vector<Index>& planes, const std::vector<Index>& rows,
                      const std::vector<Index>& columns, Visit visit) {
  for (const Index z : planes) {
    for (const Index y : rows) {
      for (const Index x : columns) visit(Coordinates{z, y, x});
    }
  }
}

}  // namespace

WindowTables tabulate(const Window& window, Index channels, Index channel_stride,
                      Index pixel_stride) {
  WindowTables tables;
  const AxisClasses planes = classify(window, 0), rows = classify(window, 1),
                    columns = classify(window, 2);
  for (const auto& [z_taps, zs] : planes) {
    for (const auto& [y_taps, ys] : rows) {
      for (const auto& [x_taps, xs] : columns) {
        const Index first_target = std::ssize(tables.targets),
                    first_term = std::ssize(tables.terms);
        each_combination(zs, ys, xs, [&](Coordinates at) {
          const Index pixel =
              (at[0] * window.target_size(1) + at[1]) * window.target_size(2) + at[2];
          tables.targets.push_back({window.origin(at).pixel * pixel_stride, pixel});
        });
        each_combination(z_taps, y_taps, x_taps, [&](Coordinates tap) {
          const Index offset = window.shift(tap).pixel * pixel_stride;
          for (Index c = 0; c < channels; ++c) {
            tables.terms.push_back(
                {offset + c * channel_stride, window.tap_index(tap) * channels + c});
          }
        });
        tables.classes.push_back({first_target, std::ssize(tables.targets) - first_target,
                                  first_term, std::ssize(tables.terms) - first_term});
      }
    }
  }
  return tables;
}

}  // namespace caffe
