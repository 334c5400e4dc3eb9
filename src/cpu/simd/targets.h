// The instruction sets that kernels are compiled for. It comes before any of Highway's headers.
#pragma once

// Leaves AVX2, AVX-512, NEON and the portable fallback. Tiles need vectors of a known size.
#define HWY_DISABLED_TARGETS \
  (HWY_SSSE3 | HWY_SSE4 | HWY_SVE | HWY_SVE2 | HWY_SVE_256 | HWY_SVE2_128 | HWY_RVV)

// Every 64-bit Arm has NEON, so there is nothing to choose, and this turns Highway's choosing off.
// With it on, GCC cannot compile the constructor of an array of vectors.
#if defined(__aarch64__) && !defined(TOOLCHAIN_MISS_SYS_AUXV_H)
#define TOOLCHAIN_MISS_SYS_AUXV_H
#endif
