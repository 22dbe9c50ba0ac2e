// The GPU's side of caffe/kernel/workgroup.hpp.
#pragma once

#include "backend/cuda/kernel/instructions.cuh"
#include "caffe/kernel/workgroup.hpp"

namespace caffe::cuda {

template <int Lanes>
class Workgroup {
  static constexpr int kSharers = kGpuBlockThreads / Lanes, kWarps = kGpuBlockThreads / 32;

 public:
  using Value = float;
  static constexpr int kQuads = Lanes / 4, kTileColumns = 4;

  struct Places {
    Index offset;
    bool live;
  };

  // `exchange` has a float for each warp and lane.
  CAFFE_INLINE Workgroup(Index index, Index count, float* memory, float* exchange)
      : first(index * kQuads),
        stride(count * kQuads),
        index_(index),
        memory_(memory + lane_),
        exchange_(exchange + lane_) {}

  static CAFFE_INLINE float read(const float* from) { return *from; }
  static CAFFE_INLINE void write(float* to, float value) { *to = value; }
  static CAFFE_INLINE float all(float value) { return value; }

  CAFFE_INLINE float load(Index slot) const { return memory_[spaced(slot) * Lanes]; }
  CAFFE_INLINE void store(Index slot, float value) const { memory_[spaced(slot) * Lanes] = value; }
  CAFFE_INLINE float* own(float* values, Index count, Index i) const {
    return values + (index_ * count + i) * Lanes + lane_;
  }

  // Starts at the warp after the last one that the previous loop used, so that short loops run
  // side by side.
  template <class Visit>
  CAFFE_INLINE void each(Index rows, Index columns, Visit visit) {
    for (Index i = turn_; i < rows * columns; i += kSharers)
      visit(modulo(i, rows), quotient(i, rows));
    turn_ = int(turn_ - round_up(rows * columns, 32 / Lanes)) & (kSharers - 1);
  }
  CAFFE_INLINE void sync() const { __syncthreads(); }

  CAFFE_INLINE float sum(float value) const {
    CAFFE_UNROLL
    for (int distance = Lanes; distance < 32; distance *= 2)
      value += __shfl_xor_sync(~0u, value, distance);
    if (threadIdx.x % 32 < Lanes) exchange_[threadIdx.x / 32 * Lanes] = value;
    sync();
    float total = 0;
    CAFFE_UNROLL
    for (int warp = 0; warp < kWarps; ++warp) total += exchange_[warp * Lanes];
    sync();
    return total;
  }

  template <class OffsetOf>
  CAFFE_INLINE Places locate(Index first_quad, Index quads, OffsetOf offset_of) const {
    const Index quad = first_quad + lane_ / 4;
    return {offset_of(min(quad, quads - 1)) + lane_ % 4, quad < quads};
  }
  CAFFE_INLINE float gather(const float* base, Places places) const { return base[places.offset]; }
  CAFFE_INLINE void scatter(float* base, Places places, float value) const {
    if (places.live) base[places.offset] = value;
  }
  CAFFE_INLINE float live(Places places) const { return places.live; }

  const Index first, stride;

 private:
  const int lane_ = threadIdx.x % Lanes;
  int turn_ = threadIdx.x / Lanes;
  const Index index_;
  float *const memory_, *const exchange_;
};

template <int Lanes, bool OnChip, class F>
CAFFE_INLINE void map_workgroups(const WorkgroupMap<F>& loop, unsigned block) {
  float* const shared = shared_memory<float>();
  Workgroup<Lanes> workgroup(block, loop.workgroups.count,
                             OnChip ? shared + kGpuBlockThreads
                                    : loop.memory + block * spaced(loop.workgroups.slots) * Lanes,
                             shared);
  loop.functor(workgroup);
}

}  // namespace caffe::cuda
