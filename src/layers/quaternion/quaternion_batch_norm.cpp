#include "caffe/batch_statistics.hpp"

namespace caffe {

// A 4 x 4 matrix for each quaternion channel is kept as its wrapped diagonals, a row of a table for
// each, so that multiplying is lane-wise. The shared variance needs only the main diagonal.
template <int L>
CAFFE_INLINE Pack<L> rotated(Pack<L> q, int by) {
  return by == 0   ? q
         : by == 1 ? swizzle<1, 2, 3, 0>(q)
         : by == 2 ? swizzle<2, 3, 0, 1>(q)
                   : swizzle<3, 0, 1, 2>(q);
}

template <int Diagonals, int L>
CAFFE_INLINE Pack<L> add_product(Pack<L> total, Table table, int first_row, Index c, Pack<L> q) {
  CAFFE_UNROLL
  for (int d = 0; d < Diagonals; ++d)
    total = total + table.column<L>(c)(first_row + d) * rotated(q, d);
  return total;
}

// The rows of the forward table, and of the backward one.
enum QuaternionRow { kCentre, kMatrix, kWhitening = kMatrix + 4, kQuaternionRows = kWhitening + 4 };
enum QuaternionGradientRow { kConstant, kOfGradient, kOfInput = kOfGradient + 4 };

// In double, since the covariance may be singular but for eps.
struct Matrix {
  double at[4][4] = {};

  template <class Element>
  static CAFFE_INLINE Matrix of(Element element) {
    Matrix result;
    for (int i = 0; i < 16; ++i) result.at[i / 4][i % 4] = element(i / 4, i % 4);
    return result;
  }

  static CAFFE_INLINE Matrix scalar(double value) {
    return of([&](int a, int b) { return a == b ? value : 0; });
  }

  // From the upper triangle, row by row.
  static CAFFE_INLINE int packed(int a, int b) {
    return min(a, b) * (7 - min(a, b)) / 2 + max(a, b);
  }
  static CAFFE_INLINE Matrix symmetric(const float* values) {
    return of([&](int a, int b) { return values[packed(a, b)]; });
  }

  static CAFFE_INLINE Matrix from_rows(const float* rows, Index channels, int diagonals) {
    return of([&](int a, int b) {
      return ((b - a) & 3) < diagonals ? rows[((b - a) & 3) * channels + a] : 0;
    });
  }
  CAFFE_INLINE void store_rows(float* rows, Index channels) const {
    for (int i = 0; i < 16; ++i) rows[i / 4 * channels + i % 4] = float(at[i % 4][(i + i / 4) % 4]);
  }

  CAFFE_INLINE Matrix transposed() const {
    return of([&](int a, int b) { return at[b][a]; });
  }
  CAFFE_INLINE Matrix operator*(const Matrix& other) const {
    return of([&](int a, int b) {
      return at[a][0] * other.at[0][b] + at[a][1] * other.at[1][b] + at[a][2] * other.at[2][b] +
             at[a][3] * other.at[3][b];
    });
  }
  CAFFE_INLINE double trace() const { return at[0][0] + at[1][1] + at[2][2] + at[3][3]; }

  // The inverse of the lower Cholesky factor of this plus eps. No pivot of that is below eps,
  // unless rounding has put it there.
  CAFFE_INLINE Matrix whitening(double eps) const {
    Matrix factor, inverse;
    for (int a = 0; a < 4; ++a) {
      for (int b = 0; b <= a; ++b) {
        double rest = at[a][b];
        for (int k = 0; k < b; ++k) rest -= factor.at[a][k] * factor.at[b][k];
        factor.at[a][b] = a == b ? sqrt(max(rest, 0.) + eps) : rest / factor.at[b][b];
      }
      for (int b = 0; b <= a; ++b) {
        double rest = a == b;
        for (int k = b; k < a; ++k) rest -= factor.at[a][k] * inverse.at[k][b];
        inverse.at[a][b] = rest / factor.at[a][a];
      }
    }
    return inverse;
  }
};

// The sums of `left`, and of its products with the components of the centred input. Without
// `left`, that is the centred input itself.
template <int Diagonals>
struct QuaternionMoments {
  CAFFE_KERNEL;
  Input values, centre, left = {};

  template <int L>
  CAFFE_INLINE Array<Pack<L>, 1 + Diagonals> at(Index, Index item, Index pixel, Index c) const {
    const Pack<L> centred = values.load<L>(item, pixel, c) - centre.load<L>(0, 0, c);
    Array<Pack<L>, 1 + Diagonals> terms{left.channels ? left.load<L>(item, pixel, c) : centred};
    CAFFE_UNROLL
    for (int d = 0; d < Diagonals; ++d) terms[1 + d] = terms[0] * rotated(centred, d);
    return terms;
  }
};

struct StoreSums {
  CAFFE_KERNEL;
  Index channels;
  float* rows;

  template <int N>
  CAFFE_INLINE void operator()(Index, Index c, Array<float, N> sums) const {
    for (int n = 0; n < N; ++n) rows[n * channels + c] = sums[n];
  }
};

struct QuaternionNormalisation {
  bool whitens;
  Index channels;
  float count;  // of the batch's elements in a channel, or zero if the statistics are stored
  const float* scale;

  CAFFE_INLINE Matrix scale_of(Index q) const {
    return whitens ? Matrix::symmetric(scale + 10 * q) : Matrix::scalar(scale[q]);
  }
};

template <class Running>
struct FindWhitening {
  CAFFE_KERNEL;
  QuaternionNormalisation norm;
  float eps, decay;
  const float* sums;
  Input pivots;
  RunningSums<Running> running;
  float* table;

  CAFFE_INLINE void operator()(Index q) const {
    float* const column = table + 4 * q;
    const Matrix covariance = statistics(q, column + kCentre * norm.channels, running.weight);
    const Matrix whitening = norm.whitens ? covariance.whitening(eps)
                                          : Matrix::scalar(1 / sqrt(covariance.trace() + eps));
    whitening.store_rows(column + kWhitening * norm.channels, norm.channels);
    (norm.scale_of(q) * whitening).store_rows(column + kMatrix * norm.channels, norm.channels);
  }

 private:
  // Before any batch has been seen, the covariance is half the identity.
  CAFFE_INLINE Matrix statistics(Index q, float* mean, const float* weight) const {
    for (int a = 0; a < 4; ++a) mean[a] = *weight == 0 ? 0 : running.mean[4 * q + a] / *weight;
    if (*weight == 0) return Matrix::scalar(0.5);
    const Matrix total = norm.whitens ? Matrix::symmetric(running.variance + 10 * q)
                                      : Matrix::scalar(running.variance[q] / 4);
    return total * Matrix::scalar(1. / *weight);
  }

  CAFFE_INLINE Matrix statistics(Index q, float* mean, float* weight) const {
    const float* const first = sums + 4 * q;
    const Matrix products =
        Matrix::from_rows(first + norm.channels, norm.channels, norm.whitens ? 4 : 1);
    const Matrix covariance = Matrix::of([&](int a, int b) {
      const double value =
          (products.at[a][b] - double(first[a]) * first[b] / norm.count) / norm.count;
      return a == b ? max(value, 0.) : value;
    });
    const auto keep = [&](float& total, double value) { total = decay * total + float(value); };
    for (int a = 0; a < 4; ++a) {
      mean[a] = first[a] / norm.count + pivots.data[pivots.offset(0, 0, 4 * q + a)];
      keep(running.mean[4 * q + a], mean[a]);
      for (int b = a; norm.whitens && b < 4; ++b)
        keep(running.variance[10 * q + Matrix::packed(a, b)], covariance.at[a][b]);
    }
    if (!norm.whitens) keep(running.variance[q], covariance.trace());
    if (q == 0) keep(*weight, 1);
    return covariance;
  }
};

template <int Diagonals>
struct Whiten {
  CAFFE_KERNEL;
  Input from;
  Table table;
  const float* shift;
  Epilogue to;

  template <int L>
  CAFFE_INLINE void at(Index item, Index pixel, Index c) const {
    const Pack<L> centred = from.load<L>(item, pixel, c) - table.column<L>(c)(kCentre);
    to.store(item, pixel, c,
             add_product<Diagonals>(per_channel(shift, table.channels).load<L>(0, 0, c), table,
                                    kMatrix, c, centred));
  }
};

struct FindWhiteningGradient {
  CAFFE_KERNEL;
  QuaternionNormalisation norm;
  const float *sums, *forward;
  Accumulator scale_gradient, shift_gradient;
  float* table;

  CAFFE_INLINE void operator()(Index q) const {
    const Index channels = norm.channels;
    const float* const total = sums + 4 * q;
    const Matrix whitening =
        Matrix::from_rows(forward + kWhitening * channels + 4 * q, channels, 4);
    const Matrix scale = norm.scale_of(q), back = (scale * whitening).transposed();
    const Matrix of_scale = Matrix::from_rows(total + channels, channels, norm.whitens ? 4 : 1) *
                            whitening.transposed();

    // The gradient of a Cholesky factor, as in Murray's arXiv 1602.07527.
    const Matrix product = scale * of_scale;
    const Matrix inner =
        norm.whitens ? Matrix::of([&](int a, int b) { return product.at[max(a, b)][min(a, b)]; })
                     : Matrix::scalar(product.trace());
    const double weight = norm.count > 0 ? -1. / norm.count : 0;
    (whitening.transposed() * inner * whitening * Matrix::scalar(weight))
        .store_rows(table + kOfInput * channels + 4 * q, channels);
    back.store_rows(table + kOfGradient * channels + 4 * q, channels);
    for (int a = 0; a < 4; ++a) {
      double constant = 0;
      for (int b = 0; b < 4; ++b) constant += back.at[a][b] * total[b];
      table[kConstant * channels + 4 * q + a] = float(weight * constant);
      if (shift_gradient.data) shift_gradient.add(4 * q + a, total[a]);
      for (int b = a; scale_gradient.data && norm.whitens && b < 4; ++b) {
        scale_gradient.add(10 * q + Matrix::packed(a, b),
                           float(of_scale.at[a][b] + (a == b ? 0 : of_scale.at[b][a])));
      }
    }
    if (scale_gradient.data && !norm.whitens) scale_gradient.add(q, float(of_scale.trace()));
  }
};

template <int Diagonals>
struct WhitenGradient {
  CAFFE_KERNEL;
  Input values, gradient;
  Table forward, backward;
  Epilogue to;

  template <int L>
  CAFFE_INLINE void at(Index item, Index pixel, Index c) const {
    const Pack<L> centred = values.load<L>(item, pixel, c) - forward.column<L>(c)(kCentre);
    const Pack<L> direct = add_product<Diagonals>(backward.column<L>(c)(kConstant), backward,
                                                  kOfGradient, c, gradient.load<L>(item, pixel, c));
    to.store(item, pixel, c, add_product<Diagonals>(direct, backward, kOfInput, c, centred));
  }
};

#ifndef CAFFE_DEVICE_CODE

// Gaudet and Maida's whitening (arXiv 1712.04604), or one variance for the four components.
class QuaternionBatchNormLayer : public Layer {
 public:
  TypeTraits type_traits() const override { return kElementwise; }
  LayerTraits traits() const override { return {.in_place = true, .statistics = 3}; }
  OperatorTraits operator_traits() const override {
    return {
        .any_layout = true, .absorbs_rectifiers = true, .workspace = kQuaternionRows * channels_};
  }

  void setup(const Blobs& bottom, const Blobs&) override {
    bottom[0]->require_quaternions();
    require(own().real("eps") > 0, "eps must be positive");
    channels_ = bottom[0]->shape().size_or_one(1);
    const Shape matrices = whitens() ? Shape{channels_ / 4, 10} : Shape{channels_ / 4};
    float* const scale = add_blob(matrices).data()->write();
    for (Index c = 0; c < channels_; ++c) {
      whitens() ? scale[c / 4 * 10 + Matrix::packed(c % 4, c % 4)] = 0.5f : scale[c / 4] = 1;
    }
    for (const Shape& shape : {Shape{channels_}, Shape{channels_}, matrices, Shape{1}})
      add_blob(shape);
  }

  void reshape(const Blobs& bottom, const Blobs& top) override {
    bottom[0]->require_quaternions();
    require_channels(*bottom[0], channels_);
    top[0]->reshape(bottom[0]->shape(), {.quaternions = true});
  }

  void forward(Recorder& recorder, const Ports& ports) const override {
    if (ports.top[0].count() > 0)
      whitens() ? normalise<4>(recorder, ports) : normalise<1>(recorder, ports);
  }

  void backward(Recorder& recorder, const Ports& ports) const override {
    whitens() ? differentiate<4>(recorder, ports) : differentiate<1>(recorder, ports);
  }

 private:
  const Params& own() const { return params().message("quaternion_batch_norm_param"); }
  bool whitens() const { return own().string("mode") == "WHITEN"; }
  BatchNormSettings settings() const { return BatchNormSettings::from(own(), phase(), channels_); }

  QuaternionNormalisation normalisation(const Ports& ports) const {
    const Index count = settings().uses_stored ? 0 : ports.top[0].count() / max(channels_, 1);
    return {whitens(), channels_, float(count), ports.param[0].data};
  }

  template <int Diagonals>
  const float* sum(Recorder& recorder, const Port& port,
                   QuaternionMoments<Diagonals> moments) const {
    float* const sums = recorder.scratch((1 + Diagonals) * channels_);
    sum_channels(recorder, port.shape[0], port.geometry(), 1, moments, StoreSums{channels_, sums});
    return sums;
  }

  template <int Diagonals>
  void normalise(Recorder& recorder, const Ports& ports) const {
    const Port& bottom = ports.bottom[0];
    const Input x = bottom.read_data();
    const auto find = [&]<class Running>(RunningSums<Running> running, const float* sums,
                                         Input pivots) {
      recorder.map(channels_ / 4,
                   FindWhitening<Running>{normalisation(ports), settings().eps, settings().decay,
                                          sums, pivots, running, ports.workspace},
                   1, 512);
    };
    float *const mean = ports.param[2].data, *const variance = ports.param[3].data,
                 *const weight = ports.param[4].data;
    if (settings().uses_stored) {
      find(RunningSums<const float>{mean, variance, weight}, nullptr, {});
    } else {
      find(RunningSums<float>{mean, variance, weight}, sum<Diagonals>(recorder, bottom, {x, x}), x);
    }
    const Epilogue y = ports.top[0].write_data();
    map_pixels(recorder, bottom.shape[0], bottom.geometry(), y.tensor,
               Whiten<Diagonals>{x, {ports.workspace, channels_}, ports.param[1].data, y});
  }

  template <int Diagonals>
  void differentiate(Recorder& recorder, const Ports& ports) const {
    const Port& bottom = ports.bottom[0];
    const Input x = bottom.read_data(), dy = ports.top[0].read_diff();
    const float* const sums =
        sum<Diagonals>(recorder, bottom, {x, per_channel(ports.workspace, channels_), dy});
    float* const table = recorder.scratch(kQuaternionRows * channels_);
    recorder.map(channels_ / 4,
                 FindWhiteningGradient{normalisation(ports), sums, ports.workspace,
                                       ports.param[0].accumulator(recorder),
                                       ports.param[1].accumulator(recorder), table},
                 1, 512);
    if (!bottom.wants_gradient) return;
    const Epilogue dx = bottom.write_diff();
    map_pixels(
        recorder, bottom.shape[0], bottom.geometry(), dx.tensor,
        WhitenGradient<Diagonals>{x, dy, {ports.workspace, channels_}, {table, channels_}, dx});
  }

  Index channels_ = 0;
};

REGISTER_LAYER_CLASS(QuaternionBatchNorm);

#endif

}  // namespace caffe
