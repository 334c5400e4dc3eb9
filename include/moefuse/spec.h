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
/// The side of the usual square block of FP8 weights that share a scale.
inline constexpr int kScaleBlock = 128;

/// Reads "softmax", "sigmoid" or "sqrt_softplus".
Score parse_score(std::string_view name);
std::string to_string(Score score);

std::string to_string(ActivationKind kind);

/// The defaults are plain SwiGLU. Fields that the kind's formula lacks must keep theirs.
struct Activation {
  ActivationKind kind = ActivationKind::kSwiGlu;
  float alpha = 1.0F;
  float up_bias = 0.0F;
  std::optional<float> clamp = {};
  /// Bounds `gate * sigmoid(alpha * gate)` from above, in place of `gate`.
  bool clamp_after = false;
  std::optional<float> gate_cap = {};
  std::optional<float> up_cap = {};

  /// "swiglu", "swigluoai" (alpha 1.702, up_bias 1 and clamp 7), "geglu", "geglu_tanh", "relu2" or
  /// "situ" (caps of 4 and 25).
  static Activation named(std::string_view name);
  bool has_gate() const { return kind != ActivationKind::kRelu2; }
  bool operator==(const Activation&) const = default;
};

/// A narrower format for the activations than the weights' would give them.
enum class ActivationFormat : std::uint8_t { kFp8 };

/// Reads "fp8".
ActivationFormat parse_activation_format(std::string_view name);
std::string to_string(ActivationFormat format);

/// The experts' weights are borrowed: an update in place takes effect on the next call.
///
/// F32, F16 and BF16 weights may be `transposed()` views. 8-bit and 4-bit weights have scales, and
/// a 4-bit tensor's last axis is half as long as is written here. A GGUF tensor's last axis counts
/// blocks, which hold their own scales.
struct ExpertsSpec {
  /// [E, 2I, H], gate rows first. [E, I, H] if the activation has no gate, or beside `up`.
  Tensor gate_up = {};
  /// [E, H, I], of the same dtype. Beside a GGUF format it may be another, or unquantised.
  Tensor down = {};
  Activation activation = {};
  /// Multipliers for blocks of R rows by C columns, in F32, F16, BF16 or E8M0:
  /// [E, 2 * ceil(I/R), ceil(H/C)], gate blocks first. The shape tells the block: R is 1, 32, 64,
  /// 128 or all rows, and C is 32, 64, 128 or all columns. [E, 1, ...] serves gate and up alike.
  std::optional<Tensor> gate_up_scale = {};
  /// [E, ceil(H/R), ceil(I/C)].
  std::optional<Tensor> down_scale = {};
  /// One for each row of `gate_up`: [E, 2I]. F32, F16 or BF16.
  std::optional<Tensor> gate_up_bias = {};
  /// [E, H], added before the routing weight.
  std::optional<Tensor> down_bias = {};
  /// Keeps activations at 16 bits or more with quantised weights. GGUF formats refuse it.
  bool precise = false;
  /// Gate and up rows alternate, gate first, and so do their biases and their scales, which must
  /// then be for single rows or for all.
  bool interleaved = false;
  /// A slot adds `expert(weight * x)` in place of `weight * expert(x)`.
  bool weight_on_input = false;
  /// This many ids, from E on, stand for experts that return their input.
  int identity_experts = 0;
  /// [E, I, H]: the up rows, where they are a tensor of their own. `gate_up`, its scales and its
  /// bias then have the gate's rows alone.
  std::optional<Tensor> up = {};
  /// [E, I], beside `up`.
  std::optional<Tensor> up_bias = {};
  /// Beside `up`, in the shape and dtype of `gate_up_scale`.
  std::optional<Tensor> up_scale = {};
  /// I32, with an entry for each id of the whole model: its place among the experts held here. An
  /// id whose entry is outside [0, E), such as -1, adds nothing.
  std::optional<Tensor> expert_map = {};
  /// Multiplies a token's sum over its slots, before any shared expert is added.
  float output_scale = 1.0F;
  /// For INT4: U8 from 0 to 127, with the shape and strides of the scales. A weight is then
  /// `(nibble - zero point) * scale`. All projections have them, or none.
  std::optional<Tensor> gate_up_zero_point = {};
  std::optional<Tensor> up_zero_point = {};
  std::optional<Tensor> down_zero_point = {};
  /// For NVFP4, whose e2m1 codes have an e4m3 scale for each 16 of a row: F32 multipliers of whole
  /// matrices. [E] or [E, 1], or [E, 2] for gate and up.
  std::optional<Tensor> gate_up_global_scale = {};
  std::optional<Tensor> up_global_scale = {};
  std::optional<Tensor> down_global_scale = {};
  /// FP8 activations for MXFP4 weights with E8M0 scales, at every batch size. Only Hopper has
  /// them; other devices keep their wider ones. FP8 weights that get them anyway accept it too.
  std::optional<ActivationFormat> activations = {};

  /// E, which leaves out the identity experts.
  int num_experts() const { return static_cast<int>(gate_up.shape[0]); }
  /// How many ids a router chooses among.
  int num_ids() const {
    return expert_map ? static_cast<int>(expert_map->shape[0]) : num_experts() + identity_experts;
  }
  int hidden_width() const {
    return static_cast<int>(gate_up.shape[2]) * values_per_element(gate_up.dtype);
  }
  int expert_width() const {
    return static_cast<int>(down.shape[2]) * values_per_element(down.dtype);
  }
  /// The same experts with every tensor on `target`.
  ExpertsSpec to(Device target) const;
};

/// Here E is `routing.num_experts`, which is `experts.num_ids()`.
struct LayerSpec {
  /// [E, H]. F32, F16 or BF16. With another width than H, calls need `Extras::router_input`.
  /// If it is left empty, each call brings `Extras::logits`.
  Tensor router_weight = {};
  Routing routing = {};
  ExpertsSpec experts = {};
  /// [E], F32. Added to the scores for ranking alone. Of [B, E], `Extras::bias_rows` picks a row.
  std::optional<Tensor> selection_bias = {};
  /// [E]. F32, F16 or BF16.
  std::optional<Tensor> logit_bias = {};
  /// One expert (E = 1) of its own width, activation and format, which every token gets.
  std::optional<ExpertsSpec> shared = {};
  /// [1, H]. The shared expert's weight is `sigmoid(x @ shared_gate.T)`, or 1 without this.
  std::optional<Tensor> shared_gate = {};
  /// [E]. F32, F16 or BF16. Multiplies each expert's routing weight, last of all.
  std::optional<Tensor> expert_scale = {};
  /// [V, k], I32 or I64. A token's experts are the row that `Extras::token_ids` names, and the
  /// router only weighs them.
  std::optional<Tensor> expert_table = {};
  /// The router never reads `x`, even where the widths agree, so calls need `Extras::router_input`.
  bool router_has_own_input = false;

  bool has_router_weight() const {
    return router_weight.rank() > 0 || router_weight.data != nullptr;
  }
  /// Zero without a router weight.
  int router_width() const { return static_cast<int>(router_weight.shape[1]); }
  bool needs_router_input() const {
    return has_router_weight() &&
           (router_has_own_input || router_width() != experts.hidden_width());
  }
  /// The same layer with every tensor on `target`.
  LayerSpec to(Device target) const;
};

}  // namespace moefuse
