#include "caffe/layer.hpp"
#include "layers/rows.hpp"

namespace caffe {

struct Standardise {
  CAFFE_KERNEL;
  Index length;
  bool scales;
  float eps;
  const float* from;
  float *to, *factors;

  template <class Team>
  CAFFE_INLINE void operator()(Index row, Team team) const {
    const float* const x = from + row * length;
    const float mean = row_mean(team, length, [&](Index i) { return x[i]; });
    const auto square = [&](Index i) { return (x[i] - mean) * (x[i] - mean); };
    const float factor = scales ? 1 / (sqrtf(row_mean(team, length, square)) + eps) : 1;
    for (Index i = team.rank; i < length; i += team.size)
      to[row * length + i] = (x[i] - mean) * factor;
    if (team.rank == 0) factors[row] = factor;
  }
};

struct StandardiseGradient {
  CAFFE_KERNEL;
  Index length;
  bool scales;
  const float *outputs, *factors, *from;
  float* to;

  template <class Team>
  CAFFE_INLINE void operator()(Index row, Team team) const {
    const float *const y = outputs + row * length, *const dy = from + row * length;
    const float mean = row_mean(team, length, [&](Index i) { return dy[i]; });
    const float along = scales ? row_mean(team, length, [&](Index i) { return dy[i] * y[i]; }) : 0;
    for (Index i = team.rank; i < length; i += team.size) {
      to[row * length + i] = (dy[i] - mean - y[i] * along) * factors[row];
    }
  }
};

#ifndef CAFFE_DEVICE_CODE

class MVNLayer : public Layer {
 public:
  TypeTraits type_traits() const override { return kElementwise; }
  LayerTraits traits() const override { return {.in_place = true}; }
  OperatorTraits operator_traits() const override { return {.workspace = rows_}; }

  void reshape(const Blobs& bottom, const Blobs& top) override {
    const Shape shape = bottom[0]->shape();
    const int axis = own().flag("across_channels") ? 1 : 2;
    rows_ = shape.count(0, axis);
    length_ = shape.count(axis);
    top[0]->reshape(shape.followed_by({1, 1, 1, 1}).slice(0, max(shape.axes(), 4)));
  }

  void forward(Recorder& recorder, const Ports& ports) const override {
    recorder.map(rows_,
                 Standardise{length_, scales(), own().real("eps"), ports.bottom[0].data,
                             ports.top[0].data, ports.workspace},
                 length_);
  }

  void backward(Recorder& recorder, const Ports& ports) const override {
    const Port &bottom = ports.bottom[0], &top = ports.top[0];
    if (!bottom.wants_gradient) return;
    recorder.map(
        rows_,
        StandardiseGradient{length_, scales(), top.data, ports.workspace, top.diff, bottom.diff},
        length_);
  }

 private:
  const Params& own() const { return params().message("mvn_param"); }
  bool scales() const { return own().flag("normalize_variance"); }

  Index rows_ = 0, length_ = 0;
};

REGISTER_LAYER_CLASS(MVN);

#endif

}  // namespace caffe
