// What only a GPU can do. The tests have a version of this file that imitates it on the CPU.
#pragma once

#include "caffe/kernel/portable.hpp"

namespace caffe::cuda {

// Returns the block's index once the previous stage's results are visible, and lets the next
// stage's blocks be set up meanwhile.
CAFFE_INLINE unsigned begin_stage() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
  asm volatile("griddepcontrol.launch_dependents;");
#endif
  return blockIdx.x;
}

template <class T>
CAFFE_INLINE T* shared_memory() {
  extern __shared__ float4 block_memory[];
  return reinterpret_cast<T*>(block_memory);
}

#if __CUDA_ARCH__ >= 800

// See FragmentA in multiply.cuh. The operands are truncated.
CAFFE_INLINE void mma_tf32(Array<float, 4>& c, Array<float, 4> a, Array<float, 2> b) {
  asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, "
      "{%0,%1,%2,%3};"
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
      : "r"(__float_as_uint(a[0])), "r"(__float_as_uint(a[1])), "r"(__float_as_uint(a[2])),
        "r"(__float_as_uint(a[3])), "r"(__float_as_uint(b[0])), "r"(__float_as_uint(b[1])));
}

// Copies 16 bytes to shared memory in the background, or writes zeros there if not `exists`.
CAFFE_INLINE void start_copy(void* to, const void* from, bool exists) {
  asm volatile(
      "cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(unsigned(__cvta_generic_to_shared(to))),
      "l"(__cvta_generic_to_global(from)), "r"(exists ? 16 : 0)
      : "memory");
}

CAFFE_INLINE void close_copy_group() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Until no more than the latest `Pending` of this thread's groups are under way.
template <int Pending>
CAFFE_INLINE void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(Pending) : "memory");
}

#endif

}  // namespace caffe::cuda
