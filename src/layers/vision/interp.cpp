#include "caffe/layer.hpp"

namespace caffe {

// The two rows, or columns, of the bottom that one of the top lies between.
struct InterpNeighbours {
  int low, high;
  float share;  // of the second

  template <class Value>
  CAFFE_INLINE Value blend(Value at_low, Value at_high) const {
    return at_low * (1 - share) + at_high * share;
  }
  CAFFE_INLINE float weight(Index i) const {
    return (i == low) * (1 - share) + (i == high) * share;
  }
};

// The rows, or columns, of the top that read one of the bottom.
struct InterpReaders {
  int first, end;
};

struct InterpAxis {
  Index input, output;
  const InterpNeighbours* neighbours;
};

struct InterpolatePixels {
  CAFFE_KERNEL;
  InterpAxis rows, columns;
  Input from;
  Epilogue to;

  template <int L>
  CAFFE_INLINE void at(Index item, Index y, Index x, Index c) const {
    const InterpNeighbours row = rows.neighbours[y], column = columns.neighbours[x];
    const auto along = [&](Index r) CAFFE_INLINE_LAMBDA {
      return column.blend(from.load<L>(item, r * columns.input + column.low, c),
                          from.load<L>(item, r * columns.input + column.high, c));
    };
    to.store(item, y * columns.output + x, c, row.blend(along(row.low), along(row.high)));
  }
};

// For a top in Caffe's layout, such as a net's output, the axes go one at a time, along its rows.
struct InterpolateColumns {
  CAFFE_KERNEL;
  Index height;
  InterpAxis columns;
  Input from;
  float* to;

  CAFFE_INLINE void operator()(Index plane, Index y, Index x) const {
    const InterpNeighbours column = columns.neighbours[x];
    const float* const row =
        from.data + from.offset(quotient(plane, from.channels), y * columns.input,
                                modulo(plane, from.channels));
    to[(plane * height + y) * columns.output + x] =
        column.blend(row[column.low * from.pixel_stride], row[column.high * from.pixel_stride]);
  }
};

struct InterpolateRows {
  CAFFE_KERNEL;
  InterpAxis rows;
  Index width;
  const float* from;
  float* to;

  template <class Team>
  CAFFE_INLINE void operator()(Index, Index plane, Index y, Team team) const {
    const InterpNeighbours row = rows.neighbours[y];
    const float *const low = from + (plane * rows.input + row.low) * width,
                       *const high = from + (plane * rows.input + row.high) * width;
    for (Index x = team.rank; x < width; x += team.size)
      to[(plane * rows.output + y) * width + x] = row.blend(low[x], high[x]);
  }
};

struct InterpolationGradient {
  CAFFE_KERNEL;
  InterpAxis rows, columns;
  const InterpReaders *row_readers, *column_readers;
  Input from;
  Epilogue to;

  template <int L>
  CAFFE_INLINE void at(Index item, Index y, Index x, Index c) const {
    Pack<L> total{};
    for (Index i = row_readers[y].first; i < row_readers[y].end; ++i) {
      for (Index j = column_readers[x].first; j < column_readers[x].end; ++j) {
        total = total + from.load<L>(item, i * columns.output + j, c) *
                            (rows.neighbours[i].weight(y) * columns.neighbours[j].weight(x));
      }
    }
    to.store(item, y * columns.input + x, c, total);
  }
};

#ifndef CAFFE_DEVICE_CODE

// Bilinear resizing with aligned corners, from DeepLab and PSPNet.
class InterpLayer : public Layer {
 public:
  TypeTraits type_traits() const override { return {.keeps_channel_order = true}; }
  OperatorTraits operator_traits() const override {
    return {.any_layout = true, .absorbs_rectifiers = true};
  }

  void setup(const Blobs&, const Blobs&) override {
    require(own().integer("pad_beg") <= 0 && own().integer("pad_end") <= 0,
            "pad_beg and pad_end can only crop, so they must be 0 or negative");
    require(own().has("zoom_factor") || own().has("shrink_factor") || has_size(),
            "give zoom_factor, shrink_factor, or both height and width");
    require(own().integer("zoom_factor") > 0 && own().integer("shrink_factor") > 0,
            "zoom_factor and shrink_factor must be positive");
  }

  void reshape(const Blobs& bottom, const Blobs& top) override {
    const Shape& shape = bottom[0]->shape();
    require_images(shape);
    require(min(cropped(shape[2]), cropped(shape[3])) > 0,
            "pad_beg and pad_end leave nothing of the bottom, of shape ", shape);
    Meaning meaning = bottom[0]->meaning();
    meaning.unflattened = {};
    top[0]->reshape({shape[0], shape[1], resized(shape[2], "height"), resized(shape[3], "width")},
                    meaning);
  }

  void forward(Recorder& recorder, const Ports& ports) const override {
    const Port& top = ports.top[0];
    const InterpAxis rows = axis(recorder, ports, 2), columns = axis(recorder, ports, 3);
    const Input from = ports.bottom[0].read_data();
    const Epilogue to = top.write_data();
    if (top.data_channels_last || to.addend.data || to.rectifier.kind != Rectifier::kNone)
      return recorder.map_channels(top.sites(), to.tensor,
                                   InterpolatePixels{rows, columns, from, to}, 4);
    const Index planes = top.shape.count(0, 2), width = columns.output;
    float* const widened = recorder.scratch(planes * rows.input * width);
    recorder.map(Extent{planes, rows.input, width},
                 InterpolateColumns{rows.input, columns, from, widened}, 1, 4);
    recorder.map(Extent{1, planes, rows.output}, InterpolateRows{rows, width, widened, top.data},
                 width);
  }

  void backward(Recorder& recorder, const Ports& ports) const override {
    const Port &bottom = ports.bottom[0], &top = ports.top[0];
    if (!bottom.wants_gradient) return;
    const Epilogue to = bottom.write_diff();
    recorder.map_channels(bottom.sites(), to.tensor,
                          InterpolationGradient{axis(recorder, ports, 2), axis(recorder, ports, 3),
                                                readers(recorder, ports, 2),
                                                readers(recorder, ports, 3), top.read_diff(), to},
                          4 * ceil_div(top.count(), bottom.count()));
  }

 private:
  const Params& own() const { return params().message("interp_param"); }
  bool has_size() const { return own().has("height") && own().has("width"); }
  Index cropped(Index size) const {
    return size + own().integer("pad_beg") + own().integer("pad_end");
  }

  Index resized(Index size, const char* field) const {
    // One factor alone overrules a size, and a size overrules both.
    const bool is_given = has_size() && own().has("zoom_factor") == own().has("shrink_factor");
    const Index steps = min((cropped(size) - 1) / own().integer("shrink_factor"), Index(1) << 30);
    const Index result = is_given ? own().integer(field) : steps * own().integer("zoom_factor") + 1;
    require(result > 0 && max(result, size) <= 1 << 24, "the ", field, " must be 1 to 2^24, not ",
            result > 0 ? max(result, size) : result);
    return result;
  }

  std::vector<InterpNeighbours> neighbours(const Ports& ports, int a) const {
    const Index first = -own().integer("pad_beg"), span = cropped(ports.bottom[0].shape[a]) - 1;
    const Index outputs = ports.top[0].shape[a], steps = max(outputs - 1, 1);
    std::vector<InterpNeighbours> result;
    for (Index i = 0; i < outputs; ++i) {
      const Index low = first + i * span / steps, rest = i * span % steps;
      result.push_back({int(low), int(low + (rest > 0)), float(rest) / float(steps)});
    }
    return result;
  }

  InterpAxis axis(Recorder& recorder, const Ports& ports, int a) const {
    return {ports.bottom[0].shape[a], ports.top[0].shape[a],
            recorder.constant(neighbours(ports, a))};
  }

  const InterpReaders* readers(Recorder& recorder, const Ports& ports, int a) const {
    std::vector<InterpReaders> result(ports.bottom[0].shape[a]);
    for (int reader = 0; const InterpNeighbours& pair : neighbours(ports, a)) {
      for (const int i : {pair.low, pair.high})
        result[i] = {result[i].end ? result[i].first : reader, reader + 1};
      ++reader;
    }
    return recorder.constant(result);
  }
};

REGISTER_LAYER_CLASS(Interp);

#endif

}  // namespace caffe
