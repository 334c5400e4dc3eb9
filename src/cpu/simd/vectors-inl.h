// The vector types that the kernels share.
//
// Highway includes this file once for each instruction set, which the guard allows.
#if defined(MOEFUSE_CPU_VECTORS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef MOEFUSE_CPU_VECTORS_INL_H
#undef MOEFUSE_CPU_VECTORS_INL_H
#else
#define MOEFUSE_CPU_VECTORS_INL_H
#endif

#include <hwy/highway.h>

#include <array>
#include <cstdint>

#include "cpu/simd/rows.h"
#include "math/formats.h"

// With sanitisers, forced inlining makes functions that take minutes to compile.
#if HWY_IS_ASAN
#undef HWY_INLINE
#define HWY_INLINE inline
#define MOEFUSE_LAMBDA
#else
// Inlines a lambda.
#define MOEFUSE_LAMBDA __attribute__((always_inline))
#endif

HWY_BEFORE_NAMESPACE();
namespace moefuse::cpu::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

using Floats = hn::CappedTag<float, kLineFloats>;
using Vector = hn::Vec<Floats>;
template <typename Lane>
using LanesOf = hn::Rebind<Lane, Floats>;
using Words = LanesOf<std::uint32_t>;
using Ints = LanesOf<std::int32_t>;
using WordVector = hn::Vec<Words>;
using IntVector = hn::Vec<Ints>;

constexpr std::int64_t kLanes = hn::MaxLanes(Floats());
constexpr int kLineBytes = kLineFloats * sizeof(float);

// Calls `body.operator()<count>()`, for a count from 1 to `kMost`.
template <int kMost, typename Body>
HWY_INLINE void with_constant(std::int64_t count, const Body& body) {
  if (count == kMost) {
    body.template operator()<kMost>();
  } else if constexpr (kMost > 1) {
    with_constant<kMost - 1>(count, body);
  }
}

HWY_INLINE Vector widen_f16(hn::Vec<LanesOf<std::uint16_t>> codes) {
#if HWY_TARGET == HWY_SCALAR || HWY_TARGET == HWY_EMU128
  // Highway's emulation reads infinity and NaN as large numbers.
  HWY_ALIGN std::array<std::uint16_t, kLanes> narrow;
  HWY_ALIGN std::array<float, kLanes> wide;
  hn::Store(codes, LanesOf<std::uint16_t>(), narrow.data());
  for (int i = 0; i < kLanes; ++i) wide[i] = math::f16_to_float(narrow[i]);
  return hn::Load(Floats(), wide.data());
#else
  return hn::PromoteTo(Floats(), hn::BitCast(LanesOf<hwy::float16_t>(), codes));
#endif
}

}  // namespace moefuse::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
