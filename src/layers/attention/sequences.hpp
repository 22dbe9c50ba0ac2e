// Position-sensitive attention within one sequence and head, in a workgroup's memory. With i a
// query's position and j a key's, the three terms of a logit are
//
//   q[i] . k[j]        q[i] . Rq[i - j]        k[j] . Rk[i - j]
//
// Everything here is a small matrix product, taken in tiles of four positions. A product with R
// runs along the diagonals of the matrix of weights, which has a border of zeros for that.
#pragma once

#include "caffe/batch_statistics.hpp"
#include "caffe/kernel/workgroup.hpp"

namespace caffe::attention {

enum Term { kContent, kByQuery, kByKey, kTerms };

// A head has 4 * key_size features: q, k, and v with twice their size. In memory a pixel is
// (quad of heads, feature, head), so that a quad of lanes is one load.
struct Geometry {
  Index items, positions, lines;  // an image has `lines` sequences
  // In pixels. As arguments, they let the two axes of a square image share their kernels.
  Index position_step, line_step;
  Index head_quads, key_size;  // both padded to whole quads

  CAFFE_INLINE Role role_of(int field) const {
    return field == 0 || field == 2   ? Role::kSize
           : field == 3 || field == 4 ? Role::kArgument
                                      : Role::kFixed;
  }

  CAFFE_INLINE Index length() const { return positions; }
  CAFFE_INLINE Index sequences() const { return items * lines; }
  CAFFE_INLINE Index quads() const { return sequences() * head_quads; }
  CAFFE_INLINE Index features() const { return 4 * key_size; }
  CAFFE_INLINE Index channels() const { return 4 * head_quads * features(); }

  CAFFE_INLINE Index first_pixel(Index sequence) const {
    return quotient(sequence, lines) * lines * positions + modulo(sequence, lines) * line_step;
  }

  // R has a row for each feature, with offset 0 in the middle.
  CAFFE_INLINE Index padded_length() const { return round_up(length(), 4); }
  CAFFE_INLINE Index relative_count() const { return features() * 2 * padded_length(); }
  CAFFE_INLINE Index relative_index(Index feature, Index offset) const {
    return (2 * feature + 1) * padded_length() + offset;
  }

  // A workgroup's memory: the weights, the batch norms' coefficients, and two blocks with a row for
  // each position, of which only the backward pass needs the second.
  static constexpr int kBorder = 3, kCoefficients = 4;
  CAFFE_INLINE Index weight_slot(Index i, Index j) const {
    return (i + kBorder) * (padded_length() + kBorder) + j;
  }
  CAFFE_INLINE Index coefficient_slot(int row, Index feature) const {
    return weight_slot(padded_length() + kBorder, 0) + row * features() + feature;
  }
  CAFFE_INLINE Index block_slot(int block, Index position, Index feature) const {
    return coefficient_slot(kCoefficients, 0) +
           (block * padded_length() + position) * (features() + 1) + feature;
  }
  CAFFE_INLINE Index slots(int blocks) const { return block_slot(blocks, 0, 0); }
};

// What every pass starts from.
struct Operands {
  Geometry geometry;
  const float* projected;
  Table projection_norm;
  const float* relative;
};

template <class Workgroup>
class Sequences {
 public:
  using Value = typename Workgroup::Value;
  using Places = typename Workgroup::Places;
  using Factors = Array<Value, kTerms>;
  static constexpr int kRows = 4, kColumns = Workgroup::kTileColumns;
  using Tile = Array<Array<Value, kColumns>, kRows>;

  CAFFE_INLINE Sequences(Workgroup& workgroup, const Operands& operands)
      : workgroup(workgroup), geometry(operands.geometry), operands_(operands) {
    workgroup.each(geometry.slots(1), 1,
                   [&](Index slot, Index) { workgroup.store(slot, Value{}); });
    workgroup.sync();
  }

  // Calls work() for each set of sequences that falls to the workgroup, with their first features
  // loaded.
  template <class Work>
  CAFFE_INLINE void each(Index features, Work work) {
    for (first_ = workgroup.first; first_ < geometry.quads(); first_ += workgroup.stride) {
      load_features(features);
      work();
      workgroup.sync();
    }
  }

  // In a tensor with `size` features for each head, and `channels` in a pixel.
  CAFFE_INLINE Places pixels(Index size, Index channels) const {
    return workgroup.locate(first_, geometry.quads(), [&](Index quad) {
      return geometry.first_pixel(quotient(quad, geometry.head_quads)) * channels +
             modulo(quad, geometry.head_quads) * 4 * size;
    });
  }
  CAFFE_INLINE Index offset(Index position, Index feature, Index channels) const {
    return position * geometry.position_step * channels + 4 * feature;
  }

  // In a table with `size` features for each head, and one row for each sequence if `row` is set.
  CAFFE_INLINE Places heads(Index size, Index row = 0) const {
    return workgroup.locate(first_, geometry.quads(), [&](Index quad) {
      return quotient(quad, geometry.head_quads) * row +
             modulo(quad, geometry.head_quads) * 4 * size;
    });
  }

  // A row of a table of the logits' batch norm.
  CAFFE_INLINE Factors of_terms(Table table, int row) const {
    const float* const values = table.values + row * table.channels;
    const Places places = heads(kTerms);
    return {workgroup.gather(values, places), workgroup.gather(values + 4, places),
            workgroup.gather(values + 8, places)};
  }

  // Leaves one of the two sums that the logits' batch norm takes, for each sequence.
  CAFFE_INLINE void store_sums(float* to, int which, Factors sums) {
    const Index channels = 4 * kTerms * geometry.head_quads;
    const Places places = heads(kTerms, 2 * channels);
    CAFFE_UNROLL
    for (int term = 0; term < kTerms; ++term) {
      const Value total = workgroup.sum(sums[term]);
      workgroup.each(1, 1, [&](Index, Index) {
        workgroup.scatter(to + which * channels + 4 * term, places, total);
      });
    }
  }

  CAFFE_INLINE Value weight(Index i, Index j) const {
    return workgroup.load(geometry.weight_slot(i, j));
  }
  CAFFE_INLINE Value entry(int block, Index position, Index feature) const {
    return workgroup.load(geometry.block_slot(block, position, feature));
  }
  CAFFE_INLINE Value feature(Index position, Index feature) const {
    return entry(0, position, feature);
  }
  CAFFE_INLINE float relative(Index feature, Index offset) const {
    return operands_.relative[geometry.relative_index(feature, offset)];
  }

  // Calls visit(row, column) for the corner of each tile.
  template <class Visit>
  CAFFE_INLINE void each_tile(Index rows, Index columns, Visit visit) {
    workgroup.each(ceil_div(rows, kRows), ceil_div(columns, kColumns),
                   [&](Index row, Index column)
                       CAFFE_INLINE_LAMBDA { visit(kRows * row, kColumns * column); });
  }

  template <class Visit>
  static CAFFE_INLINE void each_element(Visit visit) {
    CAFFE_UNROLL
    for (int x = 0; x < kRows; ++x) {
      CAFFE_UNROLL
      for (int y = 0; y < kColumns; ++y) visit(x, y);
    }
  }

  // add(total, t, x, y) adds term t to an element. The compiler shares the loads between elements.
  template <class Add>
  static CAFFE_INLINE Tile sum(Index first, Index end, Add add) {
    Tile tile{};
    CAFFE_UNROLL_ON_GPU(2)
    for (Index t = first; t < end; ++t)
      each_element([&](int x, int y) { tile[x][y] = add(tile[x][y], t, x, y); });
    return tile;
  }

  // One product in a term of logit (i, j), whose `offset` is i - j.
  CAFFE_INLINE Value product(int term, Index i, Index j, Index offset, Index c,
                             Value factor) const {
    const Index key = geometry.key_size + c;
    if (term == kContent) return feature(i, c) * factor * feature(j, key);
    return term == kByQuery ? feature(i, c) * factor * relative(c, offset)
                            : feature(j, key) * factor * relative(key, offset);
  }

  CAFFE_INLINE Tile term_tile(int term, Index i, Index j) const {
    return sum(0, geometry.key_size, [&](Value total, Index c, int x, int y) {
      return total + product(term, i + x, j + y, i - j + (x - y), c, Workgroup::all(1));
    });
  }

  CAFFE_INLINE bool exists(Index position) const {
    return position < geometry.length() || geometry.length() % 4 == 0;
  }

  // Sets each weight of a tile to value(x, y), and those past the sequence's end to zero.
  template <class Of>
  CAFFE_INLINE void store_weights(Index i, Index j, Of value) const {
    each_element([&](int x, int y) {
      workgroup.store(geometry.weight_slot(i + x, j + y),
                      exists(max(i + x, j + y)) ? value(x, y) : Value{});
    });
  }

  // The weights become the softmax of the logits. A batch norm's shift would cancel in it.
  CAFFE_INLINE void attend(Factors factors) {
    const Index length = geometry.length();
    each_tile(length, length, [&](Index i, Index j) CAFFE_INLINE_LAMBDA {
      const Tile logits = sum(0, geometry.key_size, [&](Value total, Index c, int x, int y) {
        CAFFE_UNROLL
        for (int term = 0; term < kTerms; ++term)
          total = total + product(term, i + x, j + y, i - j + (x - y), c, factors[term]);
        return total;
      });
      store_weights(i, j, [&](int x, int y) { return logits[x][y]; });
    });
    workgroup.sync();
    workgroup.each(length, 1, [&](Index i, Index) {
      const Index row = geometry.weight_slot(i, 0);
      Value largest = workgroup.load(row), total{};
      for (Index j = 1; j < length; ++j) largest = maximum(largest, workgroup.load(row + j));
      for (Index j = 0; j < length; ++j) {
        const Value power = exp_of_negative(workgroup.load(row + j) - largest);
        workgroup.store(row + j, power);
        total = total + power;
      }
      const Value scale = Workgroup::all(1) / total;
      for (Index j = 0; j < length; ++j) workgroup.store(row + j, workgroup.load(row + j) * scale);
    });
    workgroup.sync();
  }

  // Tiles of (position, feature): the weights times a block's features or R's, summed over the keys
  // for each query, or else over the queries for each key.
  template <bool OverKeys>
  CAFFE_INLINE Tile mix(Index position, int block, Index c) const {
    return sum(0, geometry.length(), [&](Value total, Index t, int x, int y) {
      return total + (OverKeys ? weight(position + x, t) : weight(t, position + x)) *
                         entry(block, t, c + y);
    });
  }

  template <bool OverKeys>
  CAFFE_INLINE Tile mix_relative(Index position, Index c) const {
    return sum(1 - kRows, geometry.length(), [&](Value total, Index t, int x, int y) {
      return total + (OverKeys ? weight(position + x, t + x) * relative(c + y, position - t)
                               : weight(t + x, position + x) * relative(c + y, t - position));
    });
  }

  // Adds to `count` of R's rows from `row` on: the weights times a block's features at the query's
  // position, or else the key's, summed along each diagonal.
  template <bool AtQuery>
  CAFFE_INLINE void add_relative_gradient(float* gradient, Index row, Index count, int block,
                                          Index column, Value factor) {
    const Index length = geometry.length(), middle = geometry.padded_length();
    each_tile(2 * middle, count, [&](Index diagonal, Index c) {
      const Index offset = diagonal - middle, lead = AtQuery ? offset : 1 - kRows - offset;
      const Tile tile =
          sum(max(lead, 0), min(length + lead + kRows - 1, length),
              [&](Value total, Index t, int x, int y) {
                return total + (AtQuery ? weight(t, t - offset - x) : weight(t + offset + x, t)) *
                                   entry(block, t, column + c + y);
              });
      each_element([&](int x, int y) {
        float* const to = workgroup.own(gradient, geometry.relative_count(),
                                        geometry.relative_index(row + c + y, offset + x));
        Workgroup::write(to, Workgroup::read(to) + tile[x][y] * factor);
      });
    });
  }

  // Copies rows of a table into the coefficients, from feature `first` on.
  CAFFE_INLINE void load_coefficients(const float* table, Index channels, int rows, int first_row,
                                      Index size, Index count, Index first = 0) {
    const Places places = heads(size);
    workgroup.each(count, rows, [&](Index c, Index row) {
      workgroup.store(geometry.coefficient_slot(first_row + row, first + c),
                      workgroup.gather(table + row * channels + 4 * c, places));
    });
  }
  CAFFE_INLINE auto coefficients(Index feature, int first_row = 0) const {
    return [this, feature, first_row](int row) {
      return workgroup.load(geometry.coefficient_slot(first_row + row, feature));
    };
  }

  Workgroup& workgroup;
  const Geometry geometry;

 private:
  CAFFE_INLINE void load_features(Index count) {
    const Index channels = geometry.channels();
    load_coefficients(operands_.projection_norm.values, channels, kShift + 1, 0,
                      geometry.features(), count);
    workgroup.sync();
    const Places places = pixels(geometry.features(), channels);
    workgroup.each(count, geometry.length(), [&](Index c, Index i) {
      const Value raw = workgroup.gather(operands_.projected + offset(i, c, channels), places);
      workgroup.store(geometry.block_slot(0, i, c), normalised(raw, coefficients(c)));
    });
    workgroup.sync();
  }

  const Operands& operands_;
  Index first_ = 0;
};

}  // namespace caffe::attention
