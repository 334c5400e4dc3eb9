// Instructions that concern one thread's registers.
#include <chrono>
#include <cmath>

#include "cuda/emulator/instructions.h"
#include "math/formats.h"

namespace moefuse::emulator {
namespace {

// A GPU's tick is 4 s, and the emulator is far slower.
using Tick = std::chrono::minutes;

// The first source goes to the upper half.
template <auto kNarrow>
void narrow_pair(Arguments& a) {
  a.set(0, Bits{kNarrow(a.real(1))} << 8 * sizeof(kNarrow(0)) | kNarrow(a.real(2)));
}

void multiply_add_pairs(Arguments& a) {
  Bits result = 0;
  for (const int shift : {0, 16}) {
    const auto value = [&](int index) { return math::bf16_to_float(a.word(index) >> shift); };
    const float sum = std::fma(value(1), value(2), a.count() > 3 ? value(3) : -0.0F);
    result |= Bits{math::float_to_bf16(sum)} << shift;
  }
  a.set(0, result);
}

// Packs two halves, or unpacks them.
void move_word(Arguments& a) {
  if (a.operand(0).bytes == 4) return a.set(0, a.bits(1) | a.bits(2) << 16);
  a.set(0, a.bits(2));
  a.set(1, a.bits(2) >> 16);
}

void add_byte_products(Arguments& a) {
  std::uint32_t sum = a.word(3);
  for (int shift = 0; shift < 32; shift += 8)
    sum += (a.word(1) >> shift & 0xFF) * static_cast<std::int8_t>(a.word(2) >> shift);
  a.set(0, sum);
}

// A selector's top bit fills the byte with its sign.
void permute_bytes(Arguments& a) {
  const Bits table = Bits{a.word(2)} << 32 | a.word(1);
  Bits result = 0;
  for (int i = 0; i < 4; ++i) {
    const Bits selector = a.word(3) >> 4 * i;
    const Bits byte = table >> 8 * (selector % 8) & 0xFF;
    result |= ((selector & 8) != 0 ? byte / 128 * 0xFF : byte) << 8 * i;
  }
  a.set(0, result);
}

void look_up_bits(Arguments& a) {
  Bits result = 0;
  for (int bit = 0; bit < 32; ++bit) {
    const auto of = [&](int index) { return a.word(index) >> bit & 1; };
    result |= (a.bits(4) >> (4 * of(1) + 2 * of(2) + of(3)) & 1) << bit;
  }
  a.set(0, result);
}

void widen_fp8_pair(Arguments& a) {
  const auto half = [&](int shift) {
    return Bits{math::float_to_f16(math::e4m3_to_float(a.word(1) >> shift))};
  };
  a.set(0, half(8) << 16 | half(0));
}

}  // namespace

std::vector<Definition> scalar_instructions() {
  return {
      {"trap", [](Arguments&) { fault("trap"); }},
      {"mov.u32 tid.x", [](Arguments&) {}},  // Its operand has the value already.
      {"mov.u32 cluster_ctarank", [](Arguments& a) { a.set(0, self().block->rank); }},
      {"mov.u32 smid", [](Arguments& a) { a.set(0, self().position.block.x); }},
      {"mov.u32 globaltimer_hi",
       [](Arguments& a) {
         a.set(0, std::chrono::steady_clock::now().time_since_epoch() / Tick(1));
       }},
      {"mov.u64 globaltimer",
       [](Arguments& a) {
         a.set(0,
               std::chrono::steady_clock::now().time_since_epoch() / std::chrono::nanoseconds(1));
       }},
      {"mov.b32", move_word},
      {"lop3.b32", look_up_bits},
      {"dp4a.u32.s32", add_byte_products},
      {"prmt.b32", permute_bytes},
      {"setp.ne.b32", [](Arguments& a) { a.set(0, a.word(1) != a.word(2)); }},
      {"selp.u32", [](Arguments& a) { a.set(0, a.bits(a.bits(3) != 0 ? 1 : 2)); }},
      {"sqrt.approx.f32", [](Arguments& a) { a.set_real(0, std::sqrt(a.real(1))); }},
      {"rcp.approx.ftz.f32", [](Arguments& a) { a.set_real(0, 1 / a.real(1)); }},
      {"ex2.approx.ftz.f32", [](Arguments& a) { a.set_real(0, std::exp2(a.real(1))); }},
      {"cvt.f32.f16", [](Arguments& a) { a.set_real(0, math::f16_to_float(a.word(1))); }},
      {"cvt.rn.bf16x2.f32", narrow_pair<math::float_to_bf16>},
      {"cvt.rn.f16x2.f32", narrow_pair<math::float_to_f16>},
      {"cvt.rn.satfinite.e4m3x2.f32", narrow_pair<math::float_to_e4m3>},
      {"cvt.rn.f16x2.e4m3x2", widen_fp8_pair},
      {"(mul|fma).rn.bf16x2", multiply_add_pairs},
  };
}

}  // namespace moefuse::emulator
