#include "caffe/layer.hpp"

namespace caffe {

struct Distribution {
  enum Kind { kUniform, kNormal, kQuaternionPolar, kUnitQuaternion };
  Kind kind;
  float offset, scale;
  float density = 1;  // the chance of not being zero
  bool signed_axis = false;
};

struct DrawValues {
  CAFFE_KERNEL;
  Distribution distribution;
  const Cursor* cursor;
  Index component_stride;
  Index rows, row_stride, element_stride;
  float* values;

  CAFFE_INLINE void operator()(Index, Index row, Index i) const {
    const Random random =
        Random{cursor->seed}.fork(cursor->passes).fork(cursor->in_batch(row, rows));
    const Random own = random.fork(i);
    float value;
    if (distribution.kind >= Distribution::kQuaternionPolar) {
      const int component = quotient(i, component_stride) & 3;
      const Random whole = random.fork(i - component * component_stride);
      value = distribution.kind == Distribution::kQuaternionPolar ? polar(whole, component)
                                                                  : unit(whole, component);
    } else {
      value = distribution.kind == Distribution::kUniform ? own.uniform(0) : own.normal();
    }
    const bool kept = distribution.density >= 1 || own.uniform(2) < distribution.density;
    values[row * row_stride + i * element_stride] =
        kept ? distribution.offset + distribution.scale * value : 0;
  }

  // Uniform on the sphere: two circles, whose squared radii are uniform and add up to 1.
  static CAFFE_INLINE float unit(Random random, int component) {
    const float share = random.uniform(0), angle = 6.2831853f * random.uniform(1 + component / 2);
    return sqrtf(component < 2 ? share : 1 - share) * (component % 2 ? sinf(angle) : cosf(angle));
  }

  // The study's Algorithm 1, with sigma = 1.
  CAFFE_INLINE float polar(Random random, int component) const {
    const float chi4 = sqrtf(-2 * (logf(random.uniform(0)) + logf(random.uniform(1))));
    const float phase = 3.14159265f * (2 * random.uniform(2) - 1);
    if (component == 0) return chi4 * cosf(phase);
    const auto axis = [&](int n) {
      return distribution.signed_axis ? 2 * random.uniform(2 + n) - 1 : random.uniform(2 + n);
    };
    const float x = axis(1), y = axis(2), z = axis(3);
    return chi4 * sinf(phase) * axis(component) / sqrtf(x * x + y * y + z * z);
  }
};

struct NormaliseRows {
  CAFFE_KERNEL;
  Index length;
  float* values;

  template <class Team>
  CAFFE_INLINE void operator()(Index row, Team team) const {
    float* const first = values + row * length;
    float total = 0;
    for (Index i = team.rank; i < length; i += team.size) total += first[i];
    total = team.sum(total);
    for (Index i = team.rank; i < length; i += team.size) first[i] /= total;
  }
};

struct BilinearKernel {
  CAFFE_KERNEL;
  Index side;
  float* values;

  CAFFE_INLINE float tent(Index i) const {
    return 1 - fabsf(float(i) - 0.5f * float(side - 1)) / float(ceil_div(side, 2));
  }
  CAFFE_INLINE void operator()(Index plane, Index y, Index x) const {
    values[(plane * side + y) * side + x] = tent(y) * tent(x);
  }
};

}  // namespace caffe

#ifndef CAFFE_DEVICE_CODE

#include <algorithm>

#include "caffe/filler.hpp"

namespace caffe {
namespace {

Distribution symmetric_uniform(float variance) {
  const float bound = sqrtf(3 * variance);
  return {Distribution::kUniform, -bound, 2 * bound};
}

Distribution centred_normal(float variance) { return {Distribution::kNormal, 0, sqrtf(variance)}; }

float caffe_fan(const Params& params, const Shape& shape) {
  const float in = float(shape.count(1)), out = float(shape.size_or_one(0) * shape.count(2));
  const std::string& norm = params.string("variance_norm");
  return norm == "FAN_IN" ? in : norm == "FAN_OUT" ? out : (in + out) / 2;
}

Distribution distribution_of(const std::string& type, const Params& params, const Shape& shape,
                             QuaternionFans fans) {
  if (type == "uniform") {
    return {Distribution::kUniform, params.real("min"), params.real("max") - params.real("min")};
  }
  if (type == "gaussian") {
    const Index sparse = params.integer("sparse");
    return {Distribution::kNormal, params.real("mean"), params.real("std"),
            sparse < 0 ? 1 : float(sparse) / float(shape.size_or_one(0))};
  }
  if (type == "positive_unitball") return {Distribution::kUniform, 0, 1};
  if (type == "xavier") return symmetric_uniform(1 / caffe_fan(params, shape));
  if (type == "msra") return centred_normal(2 / caffe_fan(params, shape));
  if (type == "channelwise_xavier") return symmetric_uniform(2 / (fans.in + fans.out));
  if (type == "channelwise_he") return centred_normal(2 / fans.in);
  if (type == "qhe" || type == "qxavier") {
    const float fan = type == "qhe" ? fans.in : fans.in + fans.out;
    return {Distribution::kQuaternionPolar, 0, 1 / sqrtf(2 * fan), 1, params.flag("signed_axis")};
  }
  if (type == "unitary") {
    const Index length = fans.transposed ? shape.size_or_one(0) : shape.count(1);
    require(length % (4 * max(fans.component_stride, 1)) == 0,
            "the unitary filler needs whole quaternions, but the blob has shape ", shape);
    return {Distribution::kUnitQuaternion, 0, 1};
  }
  fail("unknown filler type \"", type,
       "\". The fillers are qhe, qxavier, unitary, channelwise_he, channelwise_xavier, constant, "
       "uniform, gaussian, xavier, msra, positive_unitball and bilinear");
}

}  // namespace

QuaternionFans QuaternionFans::of(const Shape& shape) {
  return {float(shape.count(1)) / 4, float(shape.size_or_one(0) * shape.count(2)), shape.count(2)};
}

Filler::Filler(const Params& params, const Shape& shape, QuaternionFans fans,
               std::string_view default_type)
    : params_(params),
      type_(params.has("type") || params.has("value") ? params.string("type") : default_type),
      shape_(shape),
      fans_(fans) {
  require(type_ == "gaussian" || params.integer("sparse") < 0,
          "only the gaussian filler can be sparse");
  if (type_ == "bilinear") {
    require(shape.axes() == 4 && shape[2] == shape[3],
            "the bilinear filler needs square 2-D kernels, not shape ", shape);
  } else if (!is_constant()) {
    distribution_of(type_, params, shape, fans);  // refuses an unknown type now, not when it runs
  }
}

void Filler::record(Recorder& recorder, const Cursor* cursor, float* values) const {
  if (is_constant()) return recorder.fill(shape_.count(), values, params_.real("value"));
  if (type_ == "bilinear") {
    const Index side = shape_[2];
    return recorder.map(Extent{shape_.count(0, 2), side, side}, BilinearKernel{side, values});
  }
  const Index first = shape_.size_or_one(0), rest = shape_.count(1);
  const Distribution distribution = distribution_of(type_, params_, shape_, fans_);
  constexpr Index kCyclesPerDraw = 64;
  if (fans_.transposed) {
    recorder.map(Extent{1, rest, first},
                 DrawValues{distribution, cursor, fans_.component_stride, rest, 1, rest, values}, 1,
                 kCyclesPerDraw);
  } else {
    recorder.map(Extent{1, first, rest},
                 DrawValues{distribution, cursor, fans_.component_stride, first, rest, 1, values},
                 1, kCyclesPerDraw);
  }
  if (type_ == "positive_unitball") recorder.map(first, NormaliseRows{rest, values}, rest);
}

void Filler::fill(Blob& blob, Random random) const {
  Recorder recorder(cpu_backend());
  record(recorder, recorder.constant(std::vector{Cursor{random.state, 0}}),
         recorder.use(blob.data()));
  recorder.run();
}

void fill_or(Blob& blob, const Params& params, std::string_view field, float constant,
             Random random) {
  if (params.has(field)) return Filler(params.message(field), blob.shape()).fill(blob, random);
  std::fill_n(blob.data()->write(), blob.count(), constant);
}

}  // namespace caffe

#endif
