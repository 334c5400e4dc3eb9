// What the host and every layer of device code share. Nothing here knows of experts.
#pragma once

#include "math/portable.h"
#include "moefuse/kinds.h"

namespace moefuse::cuda {

constexpr int ceil_div(int value, int divisor) { return (value + divisor - 1) / divisor; }
constexpr int round_up(int value, int multiple) { return ceil_div(value, multiple) * multiple; }
constexpr int smaller(int a, int b) { return a < b ? a : b; }
constexpr int larger(int a, int b) { return a > b ? a : b; }

// `std::conditional_t`, since NVRTC has no standard library.
template <bool kFirst, typename First, typename Second>
struct Chosen {
  using Type = First;
};
template <typename First, typename Second>
struct Chosen<false, First, Second> {
  using Type = Second;
};
template <bool kFirst, typename First, typename Second>
using Choose = typename Chosen<kFirst, First, Second>::Type;

constexpr int kWarpSize = 32;

// A caller's matrix, or vector. Null `data` means that it is absent.
struct Matrix {
  void* data;
  int64_t row_stride;
  DType dtype;
};

struct alignas(64) TensorMapBytes {
  uint64_t opaque[16];
};

}  // namespace moefuse::cuda
