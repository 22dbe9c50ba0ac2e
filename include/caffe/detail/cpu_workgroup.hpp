// The CPU's side of kernel/workgroup.hpp.
#pragma once

#include "caffe/kernel/workgroup.hpp"

namespace caffe::cpu {

template <int L>
struct Workgroup {
  using Value = Pack<L>;
  static constexpr int kQuads = L / 4;
  // Of a tile of sums with four rows, which has to fit in the registers.
  static constexpr int kTileColumns = L == 16 ? 4 : 2;

  // Lanes past the last quad read what it does, and write nothing.
  struct Places {
    Index offsets[kQuads];
    Index live;
  };

  Index index, first, stride;
  float* memory;

  static CAFFE_INLINE Value read(const float* from) { return Value::load(from); }
  static CAFFE_INLINE void write(float* to, Value value) { value.store(to); }
  static CAFFE_INLINE Value all(float value) { return Value::all(value); }

  CAFFE_INLINE Value load(Index slot) const { return read(memory + slot * L); }
  CAFFE_INLINE void store(Index slot, Value value) const { write(memory + slot * L, value); }
  CAFFE_INLINE float* own(float* values, Index count, Index i) const {
    return values + (index * count + i) * L;
  }

  template <class Visit>
  CAFFE_INLINE void each(Index rows, Index columns, Visit visit) const {
    for (Index column = 0; column < columns; ++column) {
      for (Index row = 0; row < rows; ++row) visit(row, column);
    }
  }
  CAFFE_INLINE void sync() const {}
  CAFFE_INLINE Value sum(Value value) const { return value; }

  template <class OffsetOf>
  CAFFE_INLINE Places locate(Index first_quad, Index quads, OffsetOf offset_of) const {
    Places places{{}, quads - first_quad};
    for (int q = 0; q < kQuads; ++q) places.offsets[q] = offset_of(min(first_quad + q, quads - 1));
    return places;
  }

  CAFFE_INLINE Value gather(const float* base, const Places& places) const {
    return join<L>(base, places.offsets);
  }

  CAFFE_INLINE void scatter(float* base, const Places& places, Value value) const {
    CAFFE_UNROLL
    for (int q = 0; q < kQuads; ++q) {
      const auto& lanes = value.lanes;
      const Quad quad{{lanes[4 * q], lanes[4 * q + 1], lanes[4 * q + 2], lanes[4 * q + 3]}};
      if (q < places.live) quad.store(base + places.offsets[q]);
    }
  }

  // One in the lanes that have a problem, and zero in the rest.
  CAFFE_INLINE Value live(const Places& places) const {
    float flags[L];
    for (int lane = 0; lane < L; ++lane) flags[lane] = lane / 4 < places.live;
    return read(flags);
  }

 private:
  template <int Width>
  static CAFFE_INLINE Pack<Width> join(const float* base, const Index* offsets) {
    if constexpr (Width == 4) {
      return Quad::load(base + *offsets);
    } else {
      return concatenate(join<Width / 2>(base, offsets), join<Width / 2>(base, offsets + Width / 8),
                         std::make_integer_sequence<int, Width>());
    }
  }

  template <int Half, int... I>
  static CAFFE_INLINE Pack<2 * Half> concatenate(Pack<Half> a, Pack<Half> b,
                                                 std::integer_sequence<int, I...>) {
    return {__builtin_shufflevector(a.lanes, b.lanes, I...)};
  }
};

// A unit is one workgroup.
template <int L, class F>
CAFFE_INLINE void loop(const WorkgroupMap<F>& map, Index begin, Index end) {
  for (Index index = begin; index < end; ++index) {
    Workgroup<L> workgroup{index, index * (L / 4), map.workgroups.count * (L / 4),
                           map.memory + index * map.workgroups.slots * L};
    map.functor(workgroup);
  }
}

}  // namespace caffe::cpu
