// What a layer computes. Every back end, and the float64 reference, runs these same structs.
// T tokens, H hidden width, I expert width, E experts, k experts per token.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "moefuse/tensor.h"

namespace moefuse {

inline constexpr int kMaxExperts = 1024;
inline constexpr int kMaxTopK = 32;
/// FP8 weights have one scale for each square block of this side.
inline constexpr int kScaleBlock = 128;

enum class Score : std::uint8_t { kSoftmax, kSigmoid, kSqrtSoftplus };

/// Reads "softmax", "sigmoid" or "sqrt_softplus".
Score parse_score(std::string_view name);
std::string to_string(Score score);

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

enum class ActivationKind : std::uint8_t { kSwiGlu };

std::string to_string(ActivationKind kind);

/// `g * sigmoid(alpha * g) * (u + up_bias)`, with `g = min(gate, clamp)` and
/// `u = clip(up, -clamp, clamp)`. The defaults are plain SwiGLU.
struct Activation {
  ActivationKind kind = ActivationKind::kSwiGlu;
  float alpha = 1.0F;
  float up_bias = 0.0F;
  std::optional<float> clamp = {};
  /// Bounds `gate * sigmoid(alpha * gate)` from above, in place of `gate`.
  bool clamp_after = false;

  /// "swiglu", or "swigluoai": alpha 1.702, up_bias 1 and clamp 7.
  static Activation named(std::string_view name);
  bool operator==(const Activation&) const = default;
};

/// The experts' weights are borrowed: an update in place takes effect on the next call.
struct ExpertsSpec {
  /// [E, 2I, H], gate rows first. F32, F16, BF16 or FP8.
  Tensor gate_up = {};
  /// [E, H, I], of the same dtype.
  Tensor down = {};
  Activation activation = {};
  /// FP8 only, F32 multipliers: [E, 2 * ceil(I/128), ceil(H/128)], gate blocks first.
  std::optional<Tensor> gate_up_scale = {};
  /// FP8 only: [E, ceil(H/128), ceil(I/128)].
  std::optional<Tensor> down_scale = {};
  /// [E, 2I], F32, F16 or BF16.
  std::optional<Tensor> gate_up_bias = {};
  /// [E, H], added before the routing weight.
  std::optional<Tensor> down_bias = {};
  /// Keeps activations at 16 bits or more with quantised weights.
  bool precise = false;

  int num_experts() const { return static_cast<int>(gate_up.shape[0]); }
  int hidden_width() const { return static_cast<int>(gate_up.shape[2]); }
  int expert_width() const { return static_cast<int>(down.shape[2]); }
  /// The same experts with every tensor on `target`.
  ExpertsSpec to(Device target) const;
};

struct LayerSpec {
  /// [E, H]. F32, F16 or BF16.
  Tensor router_weight = {};
  Routing routing = {};
  ExpertsSpec experts = {};
  /// [E], F32. Added to the scores for ranking alone.
  std::optional<Tensor> selection_bias = {};
  /// [E]. F32, F16 or BF16.
  std::optional<Tensor> logit_bias = {};
  /// One expert (E = 1) of its own width, which every token gets with weight 1.
  std::optional<ExpertsSpec> shared = {};

  /// The same layer with every tensor on `target`.
  LayerSpec to(Device target) const;
};

}  // namespace moefuse
