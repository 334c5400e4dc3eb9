// Weight formats. A decoder is made for a run of up to `kRun` weights in one row, which share a
// scale, and turns one vector's worth of codes at a time into FP32.
//
// Highway includes this file once for each instruction set, which the guard allows.
#if defined(MOEFUSE_CPU_DECODERS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef MOEFUSE_CPU_DECODERS_INL_H
#undef MOEFUSE_CPU_DECODERS_INL_H
#else
#define MOEFUSE_CPU_DECODERS_INL_H
#endif

#include <hwy/highway.h>

#include <array>
#include <cstdint>

#include "cpu/gemm.h"
#include "cpu/rows.h"
#include "math/formats.h"
#include "moefuse/spec.h"

HWY_BEFORE_NAMESPACE();
namespace moefuse::cpu::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

using Floats = hn::CappedTag<float, kLineFloats>;
using Vector = hn::Vec<Floats>;
template <typename Lane>
using LanesOf = hn::Rebind<Lane, Floats>;

constexpr std::int64_t kLanes = hn::MaxLanes(Floats());
constexpr std::int64_t kRun = kScaleBlock;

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

struct Unscaled {
  HWY_INLINE void start_run(const Weights& /*weights*/, std::int64_t /*row*/,
                            std::int64_t /*column*/) {}
};

struct F32Decoder : Unscaled {
  using Code = float;
  HWY_INLINE Vector operator()(const Code* codes) const { return hn::LoadU(Floats(), codes); }
};

struct F16Decoder : Unscaled {
  using Code = std::uint16_t;
  HWY_INLINE Vector operator()(const Code* codes) const {
    return widen_f16(hn::LoadU(LanesOf<Code>(), codes));
  }
};

struct BF16Decoder : Unscaled {
  using Code = std::uint16_t;
  HWY_INLINE Vector operator()(const Code* codes) const {
    const auto wide = hn::PromoteTo(LanesOf<std::uint32_t>(), hn::LoadU(LanesOf<Code>(), codes));
    return hn::BitCast(Floats(), hn::ShiftLeft<16>(wide));
  }
};

// An e4m3 code's fields, moved into an F16's, stand for 1/256 of its value, subnormals included.
class Fp8Decoder {
 public:
  using Code = std::int8_t;

  HWY_INLINE void start_run(const Weights& weights, std::int64_t row, std::int64_t column) {
    scale_ =
        256.0F * weights.scales[row / kScaleBlock * weights.scale_stride + column / kScaleBlock];
  }

  HWY_INLINE Vector operator()(const Code* codes) const {
    const LanesOf<std::uint16_t> halves;
    const auto extended = hn::PromoteTo(LanesOf<std::int16_t>(), hn::LoadU(LanesOf<Code>(), codes));
    const auto moved = hn::ShiftLeft<7>(hn::BitCast(halves, extended));
    // Bit 14 is now a copy of the sign. It must be clear but for NaN, the one magnitude that
    // carries into it when one is added.
    const auto bit_14 = hn::And(hn::Add(moved, hn::Set(halves, 0x80)), hn::Set(halves, 0x4000));
    return hn::Mul(widen_f16(hn::Xor(moved, bit_14)), hn::Set(Floats(), scale_));
  }

 private:
  float scale_ = 0;
};

}  // namespace moefuse::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
