// The compile-time parameters. Ahead of its kernel's header, a program defines `kRouting`. A
// router's also defines `kInput` and the target's `kSharedBytes`, and a layer's `kExperts` too.
#pragma once

#include "cuda/kernels/params/basics.h"
#include "math/activation.h"

namespace moefuse::cuda {

enum class Logits : uint8_t {
  // The caller gives ids and weights, and the rest of the routing is unused.
  kNone,
  // The kernel makes them, in FP32.
  kOwn,
  // The caller's, in any floating-point type.
  kGiven,
};

struct RoutingConfig : Routing {
  Logits logits;
  bool has_selection_bias;
};

struct InputConfig {
  // e4m3 if the caller has quantised it.
  DType x;
  // Zero without a router.
  int router_width;
  DType router_input;
  DType router_weight;
  bool has_logit_bias;
  DType logit_bias;
  DType shared_gate;
  // Zero without a shared gate.
  int shared_gate_width;
  // The rows of the inputs and of these weights all start on multiples of 16 bytes.
  bool aligned;

  constexpr bool has_shared_gate() const { return shared_gate_width > 0; }
  constexpr bool has_router() const { return router_width > 0; }
  constexpr bool is_aligned_bf16() const {
    return aligned && router_input == DType::kBF16 && router_weight == DType::kBF16;
  }
};

// How activations lie in the workspace. rows.cuh has the orders that suit packed weights.
enum class RowForm : uint8_t { kFp8, kBf16, kBf16ForBytes, kBf16ForNibbles, kFp8ForNibbles };

constexpr bool is_fp8(RowForm form) {
  return form == RowForm::kFp8 || form == RowForm::kFp8ForNibbles;
}
constexpr bool is_for_nibbles(RowForm form) {
  return form == RowForm::kBf16ForNibbles || form == RowForm::kFp8ForNibbles;
}

enum class WeightLayout : uint8_t {
  kRows,
  // Transposed: the weights of one depth are adjacent.
  kColumns,
  // The same, with gate and up alternating.
  kPairedColumns,
};

struct ProjectionConfig {
  WeightLayout layout;
  DType scale;
  // With FP8 activations: the scales are applied after the main loop, and not in each step.
  bool scales_whole_rows;
  // With 4-bit weights: no two rows share a scale.
  bool scales_each_row;

  constexpr bool operator==(const ProjectionConfig&) const = default;
};

struct ActivationConfig {
  ActivationKind formula;
  math::ActivationParams swiglu;
  // Zero for none.
  float gate_cap;
  float up_cap;

  constexpr bool operator==(const ActivationConfig&) const = default;
};

// All that shapes the code of a tile.
struct BankKind {
  DType weights;
  RowForm rows;
  ProjectionConfig gate_up;
  ProjectionConfig down;
  ActivationConfig activation;
  bool weight_on_input;
  bool has_zero_points;

  constexpr bool has_gate() const { return activation.formula != ActivationKind::kRelu2; }
  constexpr bool has_global_scale() const { return gate_up.scale == DType::kF8E4M3; }
  // Its weights are quantised, and are expanded in registers.
  constexpr bool is_packed() const { return rows != RowForm::kFp8 && rows != RowForm::kBf16; }
  constexpr bool lies_as_wgmma_reads() const {
    return weights == DType::kBF16 && gate_up.layout == WeightLayout::kRows &&
           down.layout == WeightLayout::kRows;
  }
  constexpr bool operator==(const BankKind&) const = default;
};

struct BankConfig {
  // Zero for a bank that is absent, which has the other's kind.
  int width;
  BankKind kind;
};

struct PeersConfig {
  // Zero for a layer on one GPU.
  int ranks;
  // In one rank's call.
  int max_tokens;
};

struct ExpertsConfig {
  int hidden;
  // Those whose weights are on this GPU.
  int num_experts;
  // The ids from here on are identity experts.
  int first_identity;
  BankConfig routed;
  BankConfig shared;
  bool has_bias;
  bool has_expert_map;
  float output_scale;
  PeersConfig peers;

  // Each block decodes some rows of both halves. In FP8 a group shares a scale, and so a block.
  constexpr bool may_split_rows() const {
    const auto allows = [](const BankKind& kind) { return kind.is_packed() && !is_fp8(kind.rows); };
    return allows(routed.kind) && allows(shared.kind) && peers.ranks == 0;
  }
};

}  // namespace moefuse::cuda
