// The tensor cores, a warp at a time: D (16 x N) = A (16 x depth) times the transpose of B
// (N x depth). Lane 4 * q + j, which is lane j of quad q, holds these entries of A and of D:
//
//                       octet 0            octet 1
//   lower = 0: row q    columns 2j, 2j+1   columns 8+2j, 9+2j   ...
//   lower = 1: row q+8  the same           the same
#pragma once

#include "cuda/kernels/ptx/copy.cuh"
#include "cuda/kernels/ptx/warp.cuh"

namespace moefuse::cuda {

constexpr int kWarpRows = 16;
// A product takes 32 bytes of each row, so `SwizzledRows` are four of them deep.
constexpr int kProductsInRow = 4;

// Rows count through the block's warps.
MOEFUSE_INLINE int fragment_row(int lower, uint32_t thread = thread_index()) {
  return thread / kWarpSize * kWarpRows + thread % kWarpSize / 4 + 8 * lower;
}
MOEFUSE_INLINE int fragment_column(int octet, int odd, uint32_t thread = thread_index()) {
  return 8 * octet + 2 * (thread % 4) + odd;
}

// One thread's share of D.
template <int kColumns>
struct Fragment {
  MOEFUSE_INLINE float& at(int lower, int octet, int odd) {
    return values[4 * octet + 2 * lower + odd];
  }

  // Calls `visit(value, lower, octet, odd)`.
  template <typename Visit>
  MOEFUSE_INLINE void for_each(Visit visit) {
#pragma unroll
    for (int i = 0; i < kColumns / 2; ++i) visit(values[i], i / 2 % 2, i / 4, i % 2);
  }

  // The compiler does not know that wgmma writes registers late. This keeps their uses from
  // moving ahead of the wait that comes before it.
  MOEFUSE_INLINE void pin() {
#pragma unroll
    for (float& value : values) asm volatile("" : "+f"(value)::"memory");
  }

  float values[kColumns / 2];
};

// One thread's share of a BF16 A of depth 16: word `2 * octet + lower` has both its columns.
struct RegisterOperand {
  // Has the words computed before the `begin_products` that follows.
  MOEFUSE_INLINE void pin() {
#pragma unroll
    for (uint32_t& word : words) asm volatile("" : "+r"(word));
  }

  uint32_t words[4];
};

// From four 8 x 8 matrices, one for each word. Lane `8 * word + row` passes that row's address.
MOEFUSE_INLINE RegisterOperand load_operand(uint32_t row) {
  RegisterOperand a;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(a.words[0]), "=r"(a.words[1]), "=r"(a.words[2]), "=r"(a.words[3])
               : "r"(row)
               : "memory");
  return a;
}

// The row, of 16, whose address a lane passes to `load_operand`, and which of a product's two
// vectors in that row.
struct LanePlace {
  uint32_t row;
  uint32_t vector;
};
MOEFUSE_INLINE LanePlace place_in_a(uint32_t lane) { return {lane % 16, lane / 16}; }
// A load brings both words of B for two octets.
MOEFUSE_INLINE LanePlace place_in_b(uint32_t lane) {
  return {lane / 16 * 8 + lane % 8, lane / 8 % 2};
}

MOEFUSE_INLINE RegisterOperand load_transposed_operand(uint32_t column) {
  RegisterOperand a;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(a.words[0]), "=r"(a.words[1]), "=r"(a.words[2]), "=r"(a.words[3])
               : "r"(column)
               : "memory");
  return a;
}

// For one octet of D. In BF16 it has wgmma's bits.
MOEFUSE_INLINE void mma_bf16(float* d, RegisterOperand a, uint32_t first_b, uint32_t second_b) {
  asm volatile(
      "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32"
      " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
      : "r"(a.words[0]), "r"(a.words[1]), "r"(a.words[2]), "r"(a.words[3]), "r"(first_b),
        "r"(second_b));
}

}  // namespace moefuse::cuda
