// The kernels of axial attention. None stores a logit: each works them out again in its workgroup.
//
// `mixed` holds the two halves of the output before their batch norm: in each pixel the weighted
// values of all heads, then the weighted rows of Rv.
#pragma once

#include "layers/attention/sequences.hpp"

namespace caffe::attention {

// For each sequence, the sums and the sums of squares of the logits' terms.
struct MeasureLogits {
  CAFFE_KERNEL;
  Operands operands;
  float* sums;

  template <class Workgroup>
  CAFFE_INLINE void operator()(Workgroup& workgroup) const {
    Sequences<Workgroup> s(workgroup, operands);
    const Index length = s.geometry.length();
    s.each(2 * s.geometry.key_size, [&] {
      typename Sequences<Workgroup>::Factors totals{}, squares{};
      CAFFE_UNROLL
      for (int term = 0; term < kTerms; ++term) {
        s.each_tile(length, length, [&](Index i, Index j) {
          const auto tile = s.term_tile(term, i, j);
          // Sums within the tile first, which is both more exact and less of a chain.
          Array<typename Workgroup::Value, 2> own[2] = {};
          s.each_element([&](int x, int y) {
            if (!s.exists(max(i + x, j + y))) return;
            own[y % 2] = {own[y % 2][0] + tile[x][y], own[y % 2][1] + tile[x][y] * tile[x][y]};
          });
          totals[term] = totals[term] + (own[0][0] + own[1][0]);
          squares[term] = squares[term] + (own[0][1] + own[1][1]);
        });
      }
      s.store_sums(sums, 0, totals);
      s.store_sums(sums, 1, squares);
    });
  }
};

// Hands what a kernel left for each sequence to sum_channels.
struct SequenceSums {
  CAFFE_KERNEL;
  Input sums;

  template <int L>
  CAFFE_INLINE Array<Pack<L>, 2> at(Index, Index sequence, Index, Index c) const {
    return {sums.load<L>(sequence, 0, c), sums.load<L>(sequence, 1, c)};
  }
};

struct Attend {
  CAFFE_KERNEL;
  Operands operands;
  Table logit_norm;
  float* mixed;
  float* weights;  // if given, gets each query's weights as its features

  template <class Workgroup>
  CAFFE_INLINE void operator()(Workgroup& workgroup) const {
    Sequences<Workgroup> s(workgroup, operands);
    const Index length = s.geometry.length(), size = 2 * s.geometry.key_size,
                channels = s.geometry.channels();
    s.each(2 * size, [&] {
      s.attend(s.of_terms(logit_norm, kFactor));
      const auto places = s.pixels(size, channels);
      CAFFE_UNROLL
      for (int half = 0; half < 2; ++half) {
        s.each_tile(length, size, [&](Index i, Index c) {
          const auto tile = half == 0 ? s.template mix<true>(i, 0, size + c)
                                      : s.template mix_relative<true>(i, size + c);
          s.each_element([&](int x, int y) {
            if (!s.exists(i + x)) return;
            workgroup.scatter(mixed + half * channels / 2 + s.offset(i + x, c + y, channels),
                              places, tile[x][y]);
          });
        });
      }
      if (!weights) return;
      const Index row = 4 * s.geometry.head_quads * length;
      const auto rows = s.pixels(length, row);
      workgroup.each(length, length, [&](Index j, Index i) {
        workgroup.scatter(weights + s.offset(i, j, row), rows, s.weight(i, j));
      });
    });
  }
};

struct Gradients {
  float* projected;  // after its batch norm
  float* relative;   // a sum for each workgroup and lane
};

// Takes the weights as the gradient of one term of the logits. Its products go into the second
// block: the queries' and keys' from the content, then the queries' and the keys' from R.
template <class Workgroup>
CAFFE_INLINE void spread(Sequences<Workgroup>& s, int term, typename Workgroup::Value factor,
                         float* relative_gradient) {
  const Index size = s.geometry.key_size;
  const auto keep = [&](int part, auto tile_at) {
    s.each_tile(s.geometry.length(), size, [&](Index position, Index c) {
      const auto tile = tile_at(position, c);
      s.each_element([&](int x, int y) {
        s.workgroup.store(s.geometry.block_slot(1, position + x, part * size + c + y), tile[x][y]);
      });
    });
  };
  if (term == kContent) {
    keep(0, [&](Index i, Index c) { return s.template mix<true>(i, 0, size + c); });
    keep(1, [&](Index j, Index c) { return s.template mix<false>(j, 0, c); });
  } else if (term == kByQuery) {
    keep(2, [&](Index i, Index c) { return s.template mix_relative<true>(i, c); });
    s.template add_relative_gradient<true>(relative_gradient, 0, size, 0, 0, factor);
  } else {
    keep(3, [&](Index j, Index c) { return s.template mix_relative<false>(j, size + c); });
    s.template add_relative_gradient<false>(relative_gradient, size, size, 0, size, factor);
  }
}

// Combines what `spread` left into the gradients of the queries and keys. Returns, for each term,
// the workgroup member's part of the sum of the term times its gradient.
template <bool Adds, class Workgroup>
CAFFE_INLINE auto collect(Sequences<Workgroup>& s, typename Sequences<Workgroup>::Factors factors,
                          float* gradient) {
  using Value = typename Workgroup::Value;
  const Index size = s.geometry.key_size, channels = s.geometry.channels();
  const auto places = s.pixels(s.geometry.features(), channels);
  typename Sequences<Workgroup>::Factors sums{};
  s.workgroup.each(size, s.geometry.length(), [&](Index c, Index i) {
    const auto part = [&](int n) { return s.entry(1, i, n * size + c); };
    const auto put = [&](Index feature, Value value) {
      float* const to = gradient + s.offset(i, feature, channels);
      s.workgroup.scatter(to, places, Adds ? value + s.workgroup.gather(to, places) : value);
    };
    const Value query = s.feature(i, c), key = s.feature(i, size + c);
    sums = {sums[0] + query * part(0), sums[1] + query * part(2), sums[2] + key * part(3)};
    put(c, part(0) * factors[kContent] + part(2) * factors[kByQuery]);
    put(size + c, part(1) * factors[kContent] + part(3) * factors[kByKey]);
  });
  return sums;
}

// The backward pass as if the logits' statistics were constants.
struct AttendGradient {
  CAFFE_KERNEL;
  Operands operands;
  Table logit_norm, output_norm, output_slopes;
  const float *mixed, *output_gradient;
  Gradients gradients;
  float* sums;

  template <class Workgroup>
  CAFFE_INLINE void operator()(Workgroup& workgroup) const {
    Sequences<Workgroup> s(workgroup, operands);
    const Geometry& geometry = s.geometry;
    const Index length = geometry.length(), size = 2 * geometry.key_size,
                channels = geometry.channels();
    workgroup.each(geometry.relative_count(), 1, [&](Index i, Index) {
      Workgroup::write(workgroup.own(gradients.relative, geometry.relative_count(), i),
                       Workgroup::all(0));
    });
    s.each(2 * size, [&] {
      const auto factors = s.of_terms(logit_norm, kFactor);
      load_output_gradient(s);
      s.attend(factors);

      const auto places = s.pixels(2 * size, channels);
      s.each_tile(length, size, [&](Index j, Index c) {
        const auto tile = s.template mix<false>(j, 1, c);
        s.each_element([&](int x, int y) {
          if (s.exists(j + x))
            workgroup.scatter(gradients.projected + s.offset(j + x, size + c + y, channels), places,
                              tile[x][y]);
        });
      });
      s.template add_relative_gradient<true>(gradients.relative, size, size, 1, size,
                                             Workgroup::all(1));
      workgroup.sync();

      s.each_tile(length, length, [&](Index i, Index j) {
        const auto tile = s.sum(0, size, [&](auto total, Index c, int x, int y) {
          return total + s.entry(1, i + x, c) * s.feature(j + y, size + c) +
                 s.entry(1, i + x, size + c) * s.relative(size + c, i - j + (x - y));
        });
        s.store_weights(i, j, [&](int x, int y) {
          return s.weight(i + x, j + y) * (tile[x][y] - s.entry(1, i + x, 2 * size));
        });
      });
      workgroup.sync();

      CAFFE_UNROLL
      for (int term = 0; term < kTerms; ++term) spread(s, term, factors[term], gradients.relative);
      workgroup.sync();
      s.store_sums(sums, 0, {});  // a softmax's gradients add up to zero
      s.store_sums(sums, 1, collect<false>(s, factors, gradients.projected));
    });
  }

 private:
  // The second block gets the gradient of `mixed`, and in its spare column the product of the two,
  // which the softmax's gradient needs.
  template <class Workgroup>
  CAFFE_INLINE void load_output_gradient(Sequences<Workgroup>& s) const {
    constexpr int kSlopeRows = kMean + 1;
    const Geometry& geometry = s.geometry;
    const Index size = 2 * geometry.key_size, channels = geometry.channels();
    for (int half = 0; half < 2; ++half) {
      const Index first = half * channels / 2;
      s.load_coefficients(output_norm.values + first, channels, kSlopeRows, 0, size, size,
                          half * size);
      s.load_coefficients(output_slopes.values + first, channels, kGradientCoefficients, kSlopeRows,
                          size, size, half * size);
    }
    s.workgroup.sync();
    const auto places = s.pixels(size, channels), outputs = s.pixels(size, channels / 2);
    const auto live = s.workgroup.live(places);
    s.workgroup.each(geometry.length(), 1, [&](Index i, Index) {
      typename Workgroup::Value product{};
      CAFFE_UNROLL_ON_GPU(4)
      for (Index c = 0; c < size; ++c) {
        const auto outer =
            s.workgroup.gather(output_gradient + s.offset(i, c, channels / 2), outputs);
        CAFFE_UNROLL
        for (int half = 0; half < 2; ++half) {
          const Index feature = half * size + c;
          const auto value =
              s.workgroup.gather(mixed + half * channels / 2 + s.offset(i, c, channels), places);
          const auto gradient =
              live * gradient_before_normalising(outer, value, s.coefficients(feature),
                                                 s.coefficients(feature, kSlopeRows));
          s.workgroup.store(geometry.block_slot(1, i, feature), gradient);
          product = product + gradient * value;
        }
      }
      s.workgroup.store(geometry.block_slot(1, i, 2 * size), product);
    });
  }
};

// Adds the part of the gradient that flows through the logits' variances. It needs sums over the
// whole batch, so it cannot be in the pass above.
struct VarianceGradient {
  CAFFE_KERNEL;
  Operands operands;
  Table logit_norm, logit_slopes;
  Gradients gradients;

  template <class Workgroup>
  CAFFE_INLINE void operator()(Workgroup& workgroup) const {
    Sequences<Workgroup> s(workgroup, operands);
    const Index length = s.geometry.length();
    s.each(2 * s.geometry.key_size, [&] {
      const auto means = s.of_terms(logit_norm, kMean), slopes = s.of_terms(logit_slopes, kSlope);
      CAFFE_UNROLL
      for (int term = 0; term < kTerms; ++term) {
        s.each_tile(length, length, [&](Index i, Index j) {
          const auto tile = s.term_tile(term, i, j);
          s.store_weights(i, j, [&](int x, int y) { return tile[x][y] - means[term]; });
        });
        workgroup.sync();
        spread(s, term, slopes[term] * workgroup.live(s.heads(1)), gradients.relative);
        workgroup.sync();
      }
      collect<true>(s, slopes, gradients.projected);
    });
  }
};

}  // namespace caffe::attention
