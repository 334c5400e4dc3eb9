// Exchanges between the lanes of a warp. All 32 lanes must take part.
#pragma once

#include "cuda/kernels/params/basics.h"

namespace moefuse::cuda {

// Every other GPU, later ones too, gets Ampere's instructions.
constexpr bool kIsHopper = __CUDA_ARCH__ == 900;

constexpr uint32_t kAllLanes = 0xFFFFFFFFU;

// Where registers are few, it is read anew at each use. The compiler would otherwise work out the
// epilogues' addresses once, and spill them during every main loop.
MOEFUSE_INLINE uint32_t thread_index() {
  uint32_t index = threadIdx.x;
  if constexpr (!kIsHopper) asm volatile("mov.u32 %0, %%tid.x;" : "=r"(index));
  return index;
}

MOEFUSE_INLINE int lane_index() { return thread_index() % kWarpSize; }

// Tells the compiler that the whole warp agrees, so that it can use uniform registers. For
// Ampere it never believes that of code behind a spin-wait.
MOEFUSE_INLINE int uniform(int value) {
  return kIsHopper ? __shfl_sync(kAllLanes, value, 0) : value;
}

MOEFUSE_INLINE int warp_index() { return uniform(thread_index() / kWarpSize); }

// The same value, which the compiler can no longer recompute. Short of registers, it otherwise
// rebuilds whatever derives from the thread's number inside the hottest loops.
template <typename T>
MOEFUSE_INLINE T opaque(T value) {
  return __shfl_sync(kAllLanes, value, lane_index());
}

// True in one lane. The compiler knows that, and issues the lane's bulk copies without a loop.
MOEFUSE_INLINE bool is_elected_lane() {
  if constexpr (!kIsHopper) return lane_index() == 0;
  uint32_t elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xFFFFFFFF; selp.u32 %0, 1, 0, p; }"
               : "=r"(elected));
  return elected != 0;
}

MOEFUSE_INLINE int quad_index() { return lane_index() / 4; }
MOEFUSE_INLINE int lane_in_quad() { return lane_index() % 4; }

MOEFUSE_INLINE float warp_sum(float value) {
#pragma unroll
  for (int step = kWarpSize / 2; step > 0; step /= 2) {
    value += __shfl_xor_sync(kAllLanes, value, step);
  }
  return value;
}

// Over each run of `kLanes` adjacent lanes.
template <int kLanes>
MOEFUSE_INLINE float max_across(float value) {
#pragma unroll
  for (int step = kLanes / 2; step > 0; step /= 2) {
    value = fmaxf(value, __shfl_xor_sync(kAllLanes, value, step));
  }
  return value;
}

MOEFUSE_INLINE int sum_of_lower_lanes(int value) {
  int sum = value;
#pragma unroll
  for (int step = 1; step < kWarpSize; step *= 2) {
    const int below = __shfl_up_sync(kAllLanes, sum, step);
    if (lane_index() >= step) sum += below;
  }
  return sum - value;
}

// Afterwards `values[i]` of a quad's lane j is what `values[j]` of its lane i was.
template <typename T>
MOEFUSE_INLINE void transpose_in_quad(T (&values)[4]) {
#pragma unroll
  for (int step = 1; step <= 2; ++step) {
    const bool upper = (lane_index() & step) != 0;
#pragma unroll
    for (int low = 0; low < 4; ++low) {
      if ((low & step) != 0) continue;
      const T received = __shfl_xor_sync(kAllLanes, upper ? values[low] : values[low + step], step);
      values[low] = upper ? received : values[low];
      values[low + step] = upper ? values[low + step] : received;
    }
  }
}

// Transposes an 8x8 fragment of 16-bit values.
MOEFUSE_INLINE uint32_t transpose_fragment(uint32_t pair) {
  uint32_t result;
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %1;" : "=r"(result) : "r"(pair));
  return result;
}

}  // namespace moefuse::cuda
