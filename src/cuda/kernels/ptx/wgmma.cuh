// The tensor cores. A warpgroup's product is D (64 x N) = A (64 x depth) times the transpose of B
// (N x depth).
#pragma once

#include "cuda/kernels/ptx/copy.cuh"
#include "cuda/kernels/ptx/warp.cuh"

namespace moefuse::cuda {

constexpr int kWarpgroupWarps = 4;
constexpr int kWarpgroupRows = 64;
constexpr int kWarpRows = kWarpgroupRows / kWarpgroupWarps;
// One instruction takes 32 bytes of each row, so a `SwizzledRows` is four of them deep.
constexpr int kProductsInRow = 4;

// Where a thread's values lie. Rows count through the block's warps, which hold 16 each.
MOEFUSE_INLINE int fragment_row(int lower) {
  return threadIdx.x / kWarpSize * kWarpRows + quad_index() + 8 * lower;
}
MOEFUSE_INLINE int fragment_column(int octet, int odd) {
  return 8 * octet + 2 * lane_in_quad() + odd;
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

// The rows of a `SwizzledRows` from `first_row` on, which is a multiple of 8.
class SharedOperand {
 public:
  template <int kRows>
  MOEFUSE_INLINE SharedOperand(const SwizzledRows<kRows>& tile, int first_row = 0)
      : start_(shared_address(tile.vectors[first_row]) / 16) {}

  // The instruction's descriptor.
  MOEFUSE_INLINE uint64_t descriptor(int product) const {
    constexpr uint64_t kSwizzle128 = 1ULL << 62;
    constexpr uint64_t kEightRowStride = (1024ULL / 16) << 32;
    return kSwizzle128 | kEightRowStride | (start_ + 2 * product);
  }

 private:
  uint32_t start_;
};

// One thread's share of a BF16 A of depth 16. Word `2 * second + lower` has the thread's two
// columns of the first or second eight, in its upper or lower row.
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

MOEFUSE_INLINE RegisterOperand load_transposed_operand(uint32_t column) {
  RegisterOperand a;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(a.words[0]), "=r"(a.words[1]), "=r"(a.words[2]), "=r"(a.words[3])
               : "r"(column)
               : "memory");
  return a;
}

// The older instruction, for one warp's 16 rows and 8 columns. In BF16 it has wgmma's bits.
MOEFUSE_INLINE void mma_bf16(float* d, RegisterOperand a, uint32_t first_b, uint32_t second_b) {
  asm volatile(
      "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32"
      " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
      : "r"(a.words[0]), "r"(a.words[1]), "r"(a.words[2]), "r"(a.words[3]), "r"(first_b),
        "r"(second_b));
}

// Orders earlier uses of a fragment's registers before the products that follow.
MOEFUSE_INLINE void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

MOEFUSE_INLINE void commit_products() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

// Waits for all but the latest `kPending` commits.
template <int kPending = 0>
MOEFUSE_INLINE void wait_for_products() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// PTX wants every register named, and each width is an instruction of its own.
// clang-format off
#define MOEFUSE_NAMES_8 "%0, %1, %2, %3, %4, %5, %6, %7"
#define MOEFUSE_NAMES_16 MOEFUSE_NAMES_8 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define MOEFUSE_NAMES_32 MOEFUSE_NAMES_16 \
  ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define MOEFUSE_NAMES_64 MOEFUSE_NAMES_32 \
  ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47" \
  ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define MOEFUSE_EIGHT(i) \
  "+f"(d.values[i]), "+f"(d.values[i + 1]), "+f"(d.values[i + 2]), "+f"(d.values[i + 3]), \
  "+f"(d.values[i + 4]), "+f"(d.values[i + 5]), "+f"(d.values[i + 6]), "+f"(d.values[i + 7])
#define MOEFUSE_VALUES_8 MOEFUSE_EIGHT(0)
#define MOEFUSE_VALUES_16 MOEFUSE_VALUES_8, MOEFUSE_EIGHT(8)
#define MOEFUSE_VALUES_32 MOEFUSE_VALUES_16, MOEFUSE_EIGHT(16), MOEFUSE_EIGHT(24)
#define MOEFUSE_VALUES_64 MOEFUSE_VALUES_32, MOEFUSE_EIGHT(32), MOEFUSE_EIGHT(40), \
  MOEFUSE_EIGHT(48), MOEFUSE_EIGHT(56)

#define MOEFUSE_WGMMA(name, columns, count, types, operands, flag)                              \
  MOEFUSE_INLINE void name(Fragment<columns>& d, uint64_t a, uint64_t b, bool accumulate) {     \
    asm volatile("{ .reg .pred p; setp.ne.b32 p, " flag ", 0;"                                  \
                 "  wgmma.mma_async.sync.aligned.m64n" #columns types                           \
                 "  {" MOEFUSE_NAMES_##count "}, " operands "; }"                               \
                 : MOEFUSE_VALUES_##count : "l"(a), "l"(b), "r"(static_cast<int>(accumulate))); \
  }

MOEFUSE_WGMMA(wgmma_fp8, 16, 8, "k32.f32.e4m3.e4m3", "%8, %9, p, 1, 1", "%10")
MOEFUSE_WGMMA(wgmma_fp8, 32, 16, "k32.f32.e4m3.e4m3", "%16, %17, p, 1, 1", "%18")
MOEFUSE_WGMMA(wgmma_fp8, 64, 32, "k32.f32.e4m3.e4m3", "%32, %33, p, 1, 1", "%34")
MOEFUSE_WGMMA(wgmma_fp8, 128, 64, "k32.f32.e4m3.e4m3", "%64, %65, p, 1, 1", "%66")
MOEFUSE_WGMMA(wgmma_bf16, 32, 16, "k16.f32.bf16.bf16", "%16, %17, p, 1, 1, 0, 0", "%18")
MOEFUSE_WGMMA(wgmma_bf16, 128, 64, "k16.f32.bf16.bf16", "%64, %65, p, 1, 1, 0, 0", "%66")

// Always accumulates.
#define MOEFUSE_WGMMA_FROM_REGISTERS(columns, count, operands)                               \
  MOEFUSE_INLINE void wgmma_bf16(Fragment<columns>& d, RegisterOperand a, uint64_t b) {      \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" #columns "k16.f32.bf16.bf16"            \
                 " {" MOEFUSE_NAMES_##count "}, " operands ", 1, 1, 1, 0;"                   \
                 : MOEFUSE_VALUES_##count                                                    \
                 : "r"(a.words[0]), "r"(a.words[1]), "r"(a.words[2]), "r"(a.words[3]), "l"(b)); \
  }

MOEFUSE_WGMMA_FROM_REGISTERS(64, 32, "{%32, %33, %34, %35}, %36")
MOEFUSE_WGMMA_FROM_REGISTERS(128, 64, "{%64, %65, %66, %67}, %68")
// clang-format on

// Starts one step's product from zero. Its bits are the same at every width and with the operands
// swapped, which the older warp-level FP8 instruction's are not.
template <int kColumns>
MOEFUSE_INLINE void start_fp8_step(Fragment<kColumns>& d, SharedOperand a, SharedOperand b) {
  begin_products();
#pragma unroll
  for (int step = 0; step < kProductsInRow; ++step) {
    wgmma_fp8(d, a.descriptor(step), b.descriptor(step), step > 0);
  }
  commit_products();
}

}  // namespace moefuse::cuda
