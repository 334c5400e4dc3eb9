// The types that GPU kernels share with the host. So this file includes nothing.
#pragma once

namespace moefuse {

enum class DType : unsigned char {
  kF32,
  kF16,
  kBF16,
  kF8E4M3,
  kI32,
  kI64,
  /// A scale of `2^(byte - 127)`. 255 is NaN.
  kF8E8M0,
  /// Two e2m1 values in a byte, the low nibble first: the weights of MXFP4.
  kF4E2M1x2,
  /// Two integers in a byte, the low nibble first, each stored as `value + 8`.
  kI4x2,
  /// GGUF's formats. An element is a whole block of weights, with its scales.
  kGgufQ8_0,
  kGgufQ4_0,
  kGgufQ4_K,
  kGgufQ5_K,
  kGgufQ6_K,
  kGgufMxfp4,
  /// One byte, of which any value but 0 is true.
  kBool,
  kI8,
  /// As a weight, it is stored as `value + 128`.
  kU8,
  /// More of GGUF's formats.
  kGgufQ4_1,
  kGgufQ5_0,
  kGgufQ5_1,
  kGgufQ2_K,
  kGgufQ3_K,
  kGgufIQ4_NL,
  kGgufIQ4_XS,
  kGgufIQ3_S,
  kGgufIQ3_XXS,
  kGgufIQ2_S,
  kGgufIQ2_XS,
  kGgufIQ2_XXS,
};

namespace detail {

struct DTypeInfo {
  const char* name;
  int bytes;
  int values = 1;
};

// In the order of `DType`.
inline constexpr DTypeInfo kDTypes[] = {
    {"float32", 4},
    {"float16", 2},
    {"bfloat16", 2},
    {"float8_e4m3fn", 1},
    {"int32", 4},
    {"int64", 8},
    {"float8_e8m0fnu", 1},
    {"float4_e2m1fn_x2", 1, 2},
    {"int4_x2", 1, 2},
    {"gguf_q8_0", 34, 32},
    {"gguf_q4_0", 18, 32},
    {"gguf_q4_k", 144, 256},
    {"gguf_q5_k", 176, 256},
    {"gguf_q6_k", 210, 256},
    {"gguf_mxfp4", 17, 32},
    {"bool", 1},
    {"int8", 1},
    {"uint8", 1},
    {"gguf_q4_1", 20, 32},
    {"gguf_q5_0", 22, 32},
    {"gguf_q5_1", 24, 32},
    {"gguf_q2_k", 84, 256},
    {"gguf_q3_k", 110, 256},
    {"gguf_iq4_nl", 18, 32},
    {"gguf_iq4_xs", 136, 256},
    {"gguf_iq3_s", 110, 256},
    {"gguf_iq3_xxs", 98, 256},
    {"gguf_iq2_s", 82, 256},
    {"gguf_iq2_xs", 74, 256},
    {"gguf_iq2_xxs", 66, 256},
};

}  // namespace detail

/// Values in one element. Shapes and strides count elements.
constexpr int values_per_element(DType dtype) {
  const auto row = static_cast<unsigned>(dtype);
  return row < sizeof(detail::kDTypes) / sizeof(detail::DTypeInfo) ? detail::kDTypes[row].values
                                                                   : 1;
}

constexpr bool is_gguf(DType dtype) { return values_per_element(dtype) >= 32; }

enum class Score : unsigned char { kSoftmax, kSigmoid, kSqrtSoftplus };

/// How logits become expert ids and weights. docs/numerics.md gives the steps.
struct Routing {
  int num_experts = 0;
  int top_k = 0;
  Score score = Score::kSoftmax;
  /// Divides the chosen scores by `max(sum, norm_min) + norm_eps`.
  bool normalize = false;
  float norm_min = 0.0F;
  float norm_eps = 0.0F;
  float scale = 1.0F;
  /// Keeps the `top_groups` groups with the largest sum of their `group_top` best keys.
  int num_groups = 1;
  int top_groups = 1;
  int group_top = 2;

  bool operator==(const Routing&) const = default;
};

enum class ActivationKind : unsigned char {
  /// `g * sigmoid(alpha * g) * (u + up_bias)`, with `g = min(gate, clamp)` and
  /// `u = clip(up, -clamp, clamp)`.
  kSwiGlu,
  /// `gelu(gate) * up`, with the exact GELU.
  kGeGlu,
  /// The same with GELU's tanh approximation.
  kGeGluTanh,
  /// `max(up, 0)^2`. The experts have no gate rows.
  kRelu2,
  /// `cap(gate, gate_cap) * sigmoid(gate) * cap(up, up_cap)`, where `cap(v, c) = c * tanh(v / c)`,
  /// or `v` without a cap.
  kSitu,
};

}  // namespace moefuse
