// The table of weight formats. Validation, the loader, the binding, the back ends and the tests are
// all driven by it.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <string_view>
#include <utility>

#include "moefuse/tensor.h"

namespace moefuse {

// The narrowest block of a format whose scales' shape tells the block.
inline constexpr int kSmallScaleBlock = 32;
inline constexpr int kFp8ScaleColumns = 16;

enum class Scales : std::uint8_t { kNone, kInBlocks, kInTensor };

struct Format {
  std::string_view name;
  DType code;
  Scales scales = Scales::kNone;
  bool on_gpu = false;
  // The dtypes that hold its codes, by safetensors' names. Python's tensors have the same.
  std::array<std::string_view, 3> held_in = {};
  bool may_have_zero_points = false;
  // Its scales are e4m3, for `kFp8ScaleColumns` of a row, under an F32 one for the whole matrix.
  bool has_global_scale = false;

  constexpr int bits() const {
    return 8 * detail::kDTypes[static_cast<int>(code)].bytes / values_per_element(code);
  }
  constexpr bool is_integer() const { return name.starts_with("int"); }
  constexpr bool is_quantised() const { return scales != Scales::kNone; }
  constexpr bool is_held_in(std::string_view dtype) const {
    return !dtype.empty() && std::ranges::count(held_in, dtype) > 0;
  }
};

inline constexpr auto kFormats = std::to_array<Format>({
    {"float32", DType::kF32, Scales::kNone, false, {"F32"}},
    {"float16", DType::kF16, Scales::kNone, true, {"F16"}},
    {"bfloat16", DType::kBF16, Scales::kNone, true, {"BF16"}},
    {"fp8", DType::kF8E4M3, Scales::kInTensor, true, {"F8_E4M3"}},
    {"mxfp4", DType::kF4E2M1x2, Scales::kInTensor, true, {"U8", "I8", "I32"}},
    {"int4", DType::kI4x2, Scales::kInTensor, true, {"I32", "U8", "I8"}, true},
    {"nvfp4", DType::kF4E2M1x2, Scales::kInTensor, true, {"U8", "I8", "I32"}, false, true},
    {"int8", DType::kI8, Scales::kInTensor, true, {"I8"}},
    {"int8", DType::kU8, Scales::kInTensor, true, {"I32", "U8"}},
    {"q8_0", DType::kGgufQ8_0, Scales::kInBlocks},
    {"q4_0", DType::kGgufQ4_0, Scales::kInBlocks},
    {"q4_k", DType::kGgufQ4_K, Scales::kInBlocks},
    {"q5_k", DType::kGgufQ5_K, Scales::kInBlocks},
    {"q6_k", DType::kGgufQ6_K, Scales::kInBlocks},
    {"gguf_mxfp4", DType::kGgufMxfp4, Scales::kInBlocks},
    {"q4_1", DType::kGgufQ4_1, Scales::kInBlocks},
    {"q5_0", DType::kGgufQ5_0, Scales::kInBlocks},
    {"q5_1", DType::kGgufQ5_1, Scales::kInBlocks},
    {"q2_k", DType::kGgufQ2_K, Scales::kInBlocks},
    {"q3_k", DType::kGgufQ3_K, Scales::kInBlocks},
    {"iq4_nl", DType::kGgufIQ4_NL, Scales::kInBlocks},
    {"iq4_xs", DType::kGgufIQ4_XS, Scales::kInBlocks},
    {"iq3_s", DType::kGgufIQ3_S, Scales::kInBlocks},
    {"iq3_xxs", DType::kGgufIQ3_XXS, Scales::kInBlocks},
    {"iq2_s", DType::kGgufIQ2_S, Scales::kInBlocks},
    {"iq2_xs", DType::kGgufIQ2_XS, Scales::kInBlocks},
    {"iq2_xxs", DType::kGgufIQ2_XXS, Scales::kInBlocks},
});

// Null for a dtype that weights never have. Formats that share a code differ in their scales.
constexpr const Format* find_format(DType code, DType scales = DType::kF32) {
  const Format* found = nullptr;
  for (const Format& row : kFormats) {
    if (row.code == code && (!row.has_global_scale || scales == DType::kF8E4M3)) found = &row;
  }
  return found;
}

// Calls `visit.operator()<code>()`. It is compiled for each code that has such scales, so a
// format without a decoder is an error at build time.
template <Scales... kScales, typename Visit>
void with_code(DType code, const Visit& visit) {
  const auto try_row = [&]<std::size_t kRow>() {
    if constexpr (((kFormats[kRow].scales == kScales) || ...) && !kFormats[kRow].has_global_scale) {
      if (code == kFormats[kRow].code) visit.template operator()<kFormats[kRow].code>();
    }
  };
  [&]<std::size_t... kRows>(std::index_sequence<kRows...>) {
    (try_row.template operator()<kRows>(), ...);
  }
  (std::make_index_sequence<kFormats.size()>());
}

}  // namespace moefuse
