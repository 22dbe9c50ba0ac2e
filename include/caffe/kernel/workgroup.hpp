// Loops for many small problems of the same shape, each too large for registers.
//
// A workgroup works on several such problems at once, one in each lane, and has fast memory for
// their intermediate results. On the CPU it is one thread, and a Value is a vector with all the
// lanes. On a GPU it is a block, and a Value is a float: each thread serves one lane, and shares
// it.
//
// A functor takes (workgroup). Every four lanes form a quad, whose data are adjacent in memory.
//
//   workgroup.first, workgroup.stride   it takes quads first .. first + kQuads - 1, then those
//   stride later workgroup.load(slot), store    its memory, which starts with any contents
//   workgroup.each(m, n, visit)    shares out the calls visit(row, column) of an m x n grid
//   workgroup.sync()               waits for what `each` has stored
//   workgroup.sum(value)           adds up what the calls of `each` left in a variable
//   workgroup.locate(first, quads, offset_of)   where the lanes' data are, for gather and scatter
//   workgroup.own(values, count, i)   Value i of the workgroup's own in an array, for
//   Workgroup::read and write
#pragma once

#include "caffe/kernel/loops.hpp"

namespace caffe {

// A GPU skips one slot in nine, so that threads whose slots are four apart use different banks.
CAFFE_INLINE constexpr Index spaced(Index slot) { return slot + (slot >> 3); }

struct Workgroups {
  Index count;
  int lanes;
  Index slots;  // Values in each one's memory
  Index turns;  // the most sets of problems that one takes

  CAFFE_INLINE Role role_of(int field) const { return field == 2 ? Role::kFixed : Role::kSize; }

  // With room for `sum` to exchange values.
  CAFFE_INLINE Index gpu_bytes() const { return 4 * (spaced(slots) * lanes + kGpuBlockThreads); }
};

template <class F>
struct WorkgroupMap {
  static constexpr const char* kSource = "backend/cuda/kernel/workgroup.cuh";
  Workgroups workgroups;
  float* memory;  // null if it is on the GPU's chip
  F functor;
};

}  // namespace caffe
