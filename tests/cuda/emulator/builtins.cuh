// CUDA's keywords and built-in functions for the host compiler. Those that involve other threads
// are written as the PTX that they stand for.
#pragma once

#include "cuda/emulator/interface.h"

#define __CUDACC_RTC__
#define __device__
#define __global__
#define __grid_constant__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define threadIdx moefuse::emulator::position().thread
#define blockIdx moefuse::emulator::position().block
#define gridDim moefuse::emulator::position().blocks

namespace moefuse::emulator {

template <typename T>
Operand input(T value) {
  Operand operand = {0, nullptr, sizeof(T)};
  __builtin_memcpy(&operand.bits, &value, sizeof(T));
  return operand;
}

template <typename T>
Operand output(T& place) {
  return {0, &place, sizeof(T)};
}

template <typename... Operands>
void run(const char* ptx, Operands... operands) {
  Operand all[] = {operands..., {}};
  execute(ptx, all);
}

template <typename Result, typename... Inputs>
Result result_of(const char* ptx, Inputs... inputs) {
  Result result;
  run(ptx, output(result), input(inputs)...);
  return result;
}

}  // namespace moefuse::emulator

struct alignas(8) uint2 {
  unsigned x, y;
};
struct alignas(16) uint4 {
  unsigned x, y, z, w;
};
struct alignas(8) float2 {
  float x, y;
};

extern "C" {
float expf(float);
float logf(float);
float log1pf(float);
float erfcf(float);
float tanhf(float);
float fabsf(float);
float fmaxf(float, float);
float fminf(float, float);
float fmaf(float, float, float);
}

template <typename A, typename B>
auto min(A a, B b) {
  return a < b ? a : b;
}
template <typename A, typename B>
auto max(A a, B b) {
  return a > b ? a : b;
}

inline unsigned __float_as_uint(float value) { return __builtin_bit_cast(unsigned, value); }
inline float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
inline int __popc(unsigned bits) { return __builtin_popcount(bits); }
inline int __ffs(int bits) { return __builtin_ffs(bits); }
inline uint4 __ldcs(const uint4* address) { return *address; }
inline unsigned __cvta_generic_to_shared(const void* pointer) {
  return moefuse::emulator::shared_address(pointer);
}

inline unsigned __byte_perm(unsigned low, unsigned high, unsigned selectors) {
  const auto bytes = static_cast<unsigned long long>(high) << 32 | low;
  unsigned result = 0;
  for (int i = 0; i < 4; ++i) result |= (bytes >> 8 * (selectors >> 4 * i & 7) & 0xFF) << 8 * i;
  return result;
}

// One thread runs at a time.
template <typename T, typename Amount>
T atomicAdd(T* counter, Amount amount) {
  return (*counter += amount) - amount;
}

inline void __trap() { moefuse::emulator::run("trap;"); }
inline void __syncthreads() { moefuse::emulator::run("bar.sync 0;"); }
inline void __syncwarp() { moefuse::emulator::run("bar.warp.sync;"); }

inline unsigned __ballot_sync(unsigned /*lanes*/, bool vote) {
  return moefuse::emulator::result_of<unsigned>("vote.sync.ballot.b32 %0, %1;", vote);
}

#define MOEFUSE_SHUFFLE(name, mode)                                                            \
  template <typename T>                                                                        \
  T name(unsigned /*lanes*/, T value, int lane) {                                              \
    static_assert(sizeof(T) == 4);                                                             \
    return moefuse::emulator::result_of<T>("shfl.sync." mode ".b32 %0, %1, %2;", value, lane); \
  }
MOEFUSE_SHUFFLE(__shfl_sync, "idx")
MOEFUSE_SHUFFLE(__shfl_xor_sync, "bfly")
MOEFUSE_SHUFFLE(__shfl_up_sync, "up")

#define MOEFUSE_REDUCTION(name, T, operation)                                          \
  inline T name(unsigned /*lanes*/, T value) {                                         \
    return moefuse::emulator::result_of<T>("redux.sync." operation " %0, %1;", value); \
  }
MOEFUSE_REDUCTION(__reduce_add_sync, int, "add.s32")
MOEFUSE_REDUCTION(__reduce_min_sync, int, "min.s32")
MOEFUSE_REDUCTION(__reduce_max_sync, unsigned, "max.u32")
