#include "caffe/channelwise.hpp"
#include "layers/rows.hpp"

namespace caffe {

// `moments` has each row's mean and the inverse of its deviation.
struct LayerNormRows {
  CAFFE_KERNEL;
  Index length;
  float eps;
  const float *from, *scale, *shift;
  float *to, *moments;

  template <class Team>
  CAFFE_INLINE void operator()(Index row, Team team) const {
    const float* const x = from + row * length;
    float* const y = to + row * length;
    const float mean = row_mean(team, length, [&](Index i) { return x[i]; });
    const float variance =
        row_mean(team, length, [&](Index i) { return (x[i] - mean) * (x[i] - mean); });
    const float factor = 1 / sqrtf(variance + eps);
    for (Index i = team.rank; i < length; i += team.size) {
      const float standard = (x[i] - mean) * factor;
      y[i] = scale ? standard * scale[i] + shift[i] : standard;
    }
    if (team.rank == 0) moments[2 * row] = mean, moments[2 * row + 1] = factor;
  }
};

struct LayerNormRowsGradient {
  CAFFE_KERNEL;
  Index length;
  const float *values, *moments, *scale, *from;
  float* to;

  template <class Team>
  CAFFE_INLINE void operator()(Index row, Team team) const {
    scale ? propagate(row, team, [&](Index i) { return scale[i]; })
          : propagate(row, team, [](Index) { return 1.f; });
  }

  template <class Team, class Scale>
  CAFFE_INLINE void propagate(Index row, Team team, Scale scale_at) const {
    const float *const x = values + row * length, *const dy = from + row * length;
    const float mean = moments[2 * row], factor = moments[2 * row + 1];
    const float shared = row_mean(team, length, [&](Index i) { return dy[i] * scale_at(i); });
    const float along = factor * factor * row_mean(team, length, [&](Index i) {
                          return dy[i] * scale_at(i) * (x[i] - mean);
                        });
    for (Index i = team.rank; i < length; i += team.size)
      to[row * length + i] = (dy[i] * scale_at(i) - shared - (x[i] - mean) * along) * factor;
  }
};

// For the gradients of the scale and of the shift.
struct LayerNormTerms {
  CAFFE_KERNEL;
  Input values, gradient;
  const float* moments;

  template <int L>
  CAFFE_INLINE Array<Pack<L>, 2> at(Index /*sum*/, Index row, Index, Index c) const {
    const Pack<L> dy = gradient.load<L>(row, 0, c);
    return {dy * (values.load<L>(row, 0, c) - moments[2 * row]) * moments[2 * row + 1], dy};
  }
};

struct AddToScaleAndShift {
  CAFFE_KERNEL;
  Accumulator scale, shift;

  CAFFE_INLINE void operator()(Index, Index c, Array<float, 2> totals) const {
    if (scale.data) scale.add(c, totals[0]);
    if (shift.data) shift.add(c, totals[1]);
  }
};

}  // namespace caffe

#ifndef CAFFE_DEVICE_CODE

#include "layers/normalisation/affine_norm.hpp"

namespace caffe {

class LayerNormLayer : public AffineNormLayer {
 public:
  TypeTraits type_traits() const override { return {.keeps_positions = true}; }
  OperatorTraits operator_traits() const override { return {.workspace = 2 * rows_}; }

  void setup(const Blobs& bottom, const Blobs&) override {
    create_parameters(own(), row_shape(*bottom[0]));
  }

  void reshape(const Blobs& bottom, const Blobs& top) override {
    const Shape row = row_shape(*bottom[0]);
    require(row.count() > 0, "a bottom of shape ", bottom[0]->shape(), " has nothing to normalise");
    if (!blobs().empty()) {
      require(row == blobs()[0]->shape(), "a bottom of shape ", bottom[0]->shape(),
              " does not end in the scale's shape, ", blobs()[0]->shape());
    }
    length_ = row.count(), rows_ = bottom[0]->count() / length_;
    top[0]->reshape_like(*bottom[0]);
  }

  void forward(Recorder& recorder, const Ports& ports) const override {
    recorder.map(rows_,
                 LayerNormRows{length_, eps_, ports.bottom[0].data, parameter(ports, 0),
                               parameter(ports, 1), ports.top[0].data, ports.workspace},
                 length_);
  }

  void backward(Recorder& recorder, const Ports& ports) const override {
    const Port &bottom = ports.bottom[0], &top = ports.top[0];
    const AddToScaleAndShift finish{gradient(recorder, ports, 0), gradient(recorder, ports, 1)};
    if (finish.scale.data || finish.shift.data) {
      const Port::Geometry row{length_, 1};
      sum_channels(recorder, rows_, row, 1,
                   LayerNormTerms{bottom.read_data(row), top.read_diff(row), ports.workspace},
                   finish);
    }
    if (!bottom.wants_gradient) return;
    recorder.map(rows_,
                 LayerNormRowsGradient{length_, bottom.data, ports.workspace, parameter(ports, 0),
                                       top.diff, bottom.diff},
                 length_);
  }

 private:
  const Params& own() const { return params().message("layer_norm_param"); }
  Shape row_shape(const Blob& bottom) const {
    return bottom.shape().slice(bottom.shape().axis(own().integer("axis")));
  }

  Index rows_ = 0, length_ = 0;
};

REGISTER_LAYER_CLASS(LayerNorm);

}  // namespace caffe

#endif
