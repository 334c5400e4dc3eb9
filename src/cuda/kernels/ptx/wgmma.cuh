// Hopper's tensor cores, for four warps at a time. The fragments are those of mma.cuh.
#pragma once

#include "cuda/kernels/ptx/mma.cuh"

namespace moefuse::cuda {

constexpr int kWarpgroupWarps = 4;
constexpr int kWarpgroupRows = kWarpgroupWarps * kWarpRows;

MOEFUSE_INLINE int warpgroup_row() { return warp_index() / kWarpgroupWarps * kWarpgroupRows; }

// The rows of a `SwizzledRows` from `first_row` on, which is a multiple of 8.
class SharedOperand {
 public:
  template <int kRows>
  MOEFUSE_INLINE SharedOperand(const SwizzledRows<kRows>& rows, int first_row = 0)
      : start_(shared_address(&rows.vectors[0][0] + first_row * rows.kVectorsPerRow) / 16) {}

  // The instruction's descriptor.
  MOEFUSE_INLINE uint64_t descriptor(int product) const {
    constexpr uint64_t kSwizzle128 = 1ULL << 62;
    constexpr uint64_t kEightRowStride = (1024ULL / 16) << 32;
    return kSwizzle128 | kEightRowStride | (start_ + 2 * product);
  }

 private:
  uint32_t start_;
};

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
#define MOEFUSE_NAMES_48 MOEFUSE_NAMES_32 \
  ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47"
#define MOEFUSE_NAMES_64 MOEFUSE_NAMES_48 \
  ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define MOEFUSE_NAMES_128 MOEFUSE_NAMES_64 \
  ", %64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77" \
  ", %78, %79, %80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91" \
  ", %92, %93, %94, %95, %96, %97, %98, %99, %100, %101, %102, %103, %104, %105" \
  ", %106, %107, %108, %109, %110, %111, %112, %113, %114, %115, %116, %117, %118, %119" \
  ", %120, %121, %122, %123, %124, %125, %126, %127"
#define MOEFUSE_EIGHT(d, i) \
  "+f"(d.values[i]), "+f"(d.values[i + 1]), "+f"(d.values[i + 2]), "+f"(d.values[i + 3]), \
  "+f"(d.values[i + 4]), "+f"(d.values[i + 5]), "+f"(d.values[i + 6]), "+f"(d.values[i + 7])
#define MOEFUSE_VALUES_8(d) MOEFUSE_EIGHT(d, 0)
#define MOEFUSE_VALUES_16(d) MOEFUSE_VALUES_8(d), MOEFUSE_EIGHT(d, 8)
#define MOEFUSE_VALUES_32(d) MOEFUSE_VALUES_16(d), MOEFUSE_EIGHT(d, 16), MOEFUSE_EIGHT(d, 24)
#define MOEFUSE_VALUES_48(d) MOEFUSE_VALUES_32(d), MOEFUSE_EIGHT(d, 32), MOEFUSE_EIGHT(d, 40)
#define MOEFUSE_VALUES_64(d) MOEFUSE_VALUES_48(d), MOEFUSE_EIGHT(d, 48), MOEFUSE_EIGHT(d, 56)

#define MOEFUSE_WGMMA(name, columns, count, types, operands, flag)                              \
  MOEFUSE_INLINE void name(Fragment<columns>& d, uint64_t a, uint64_t b, bool accumulate) {     \
    asm volatile("{ .reg .pred p; setp.ne.b32 p, " flag ", 0;"                                  \
                 "  wgmma.mma_async.sync.aligned.m64n" #columns types                           \
                 "  {" MOEFUSE_NAMES_##count "}, " operands "; }"                               \
                 : MOEFUSE_VALUES_##count(d) : "l"(a), "l"(b), "r"(static_cast<int>(accumulate))); \
  }

MOEFUSE_WGMMA(wgmma_fp8, 16, 8, "k32.f32.e4m3.e4m3", "%8, %9, p, 1, 1", "%10")
MOEFUSE_WGMMA(wgmma_fp8, 32, 16, "k32.f32.e4m3.e4m3", "%16, %17, p, 1, 1", "%18")
MOEFUSE_WGMMA(wgmma_fp8, 64, 32, "k32.f32.e4m3.e4m3", "%32, %33, p, 1, 1", "%34")
MOEFUSE_WGMMA(wgmma_fp8, 128, 64, "k32.f32.e4m3.e4m3", "%64, %65, p, 1, 1", "%66")
MOEFUSE_WGMMA(wgmma_bf16, 16, 8, "k16.f32.bf16.bf16", "%8, %9, p, 1, 1, 0, 0", "%10")
MOEFUSE_WGMMA(wgmma_bf16, 32, 16, "k16.f32.bf16.bf16", "%16, %17, p, 1, 1, 0, 0", "%18")
MOEFUSE_WGMMA(wgmma_bf16, 64, 32, "k16.f32.bf16.bf16", "%32, %33, p, 1, 1, 0, 0", "%34")
MOEFUSE_WGMMA(wgmma_bf16, 128, 64, "k16.f32.bf16.bf16", "%64, %65, p, 1, 1, 0, 0", "%66")

// Always accumulates.
#define MOEFUSE_WGMMA_FROM_REGISTERS(columns, count, operands)                               \
  MOEFUSE_INLINE void wgmma_bf16(Fragment<columns>& d, RegisterOperand a, uint64_t b) {      \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" #columns "k16.f32.bf16.bf16"            \
                 " {" MOEFUSE_NAMES_##count "}, " operands ", 1, 1, 1, 0;"                   \
                 : MOEFUSE_VALUES_##count(d)                                                 \
                 : "r"(a.words[0]), "r"(a.words[1]), "r"(a.words[2]), "r"(a.words[3]), "l"(b)); \
  }

MOEFUSE_WGMMA_FROM_REGISTERS(32, 16, "{%16, %17, %18, %19}, %20")
MOEFUSE_WGMMA_FROM_REGISTERS(64, 32, "{%32, %33, %34, %35}, %36")
MOEFUSE_WGMMA_FROM_REGISTERS(96, 48, "{%48, %49, %50, %51}, %52")
MOEFUSE_WGMMA_FROM_REGISTERS(128, 64, "{%64, %65, %66, %67}, %68")

// A has e5m2 values, and B has e4m3 ones.
#define MOEFUSE_WGMMA_MIXED(columns, count, operands, flag)                                      \
  MOEFUSE_INLINE void wgmma_e5m2_a(Fragment<columns>& d, RegisterOperand a, uint64_t b,          \
                                   bool accumulate) {                                            \
    asm volatile("{ .reg .pred p; setp.ne.b32 p, " flag ", 0;"                                   \
                 "  wgmma.mma_async.sync.aligned.m64n" #columns "k32.f32.e5m2.e4m3"              \
                 "  {" MOEFUSE_NAMES_##count "}, " operands ", p, 1, 1; }"                       \
                 : MOEFUSE_VALUES_##count(d)                                                     \
                 : "r"(a.words[0]), "r"(a.words[1]), "r"(a.words[2]), "r"(a.words[3]), "l"(b),   \
                   "r"(static_cast<int>(accumulate)));                                           \
  }

MOEFUSE_WGMMA_MIXED(16, 8, "{%8, %9, %10, %11}, %12", "%13")
MOEFUSE_WGMMA_MIXED(32, 16, "{%16, %17, %18, %19}, %20", "%21")
MOEFUSE_WGMMA_MIXED(64, 32, "{%32, %33, %34, %35}, %36", "%37")
MOEFUSE_WGMMA_MIXED(96, 48, "{%48, %49, %50, %51}, %52", "%53")

// 256 columns, as two fragments. Always accumulates.
MOEFUSE_INLINE void wgmma_bf16(Fragment<128> (&d)[2], uint64_t a, uint64_t b) {
  asm volatile("wgmma.mma_async.sync.aligned.m64n256k16.f32.bf16.bf16"
               " {" MOEFUSE_NAMES_128 "}, %128, %129, 1, 1, 1, 0, 0;"
               : MOEFUSE_VALUES_64(d[0]), MOEFUSE_VALUES_64(d[1]) : "l"(a), "l"(b));
}
// clang-format on

template <int kColumns>
MOEFUSE_INLINE void add_bf16_step(Fragment<kColumns>& d, SharedOperand a, SharedOperand b) {
#pragma unroll
  for (int i = 0; i < kProductsInRow; ++i) wgmma_bf16(d, a.descriptor(i), b.descriptor(i), true);
}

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
