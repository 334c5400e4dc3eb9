// The compile-time parameters. Each program defines those that it needs, as `kRouting`, `kInput`
// and `kExperts`, ahead of the kernel's header.
#pragma once

#include "cuda/kernels/params/basics.h"
#include "math/activation.h"

namespace moefuse::cuda {

enum class ScoreKind : uint8_t { kSoftmax, kSigmoid, kSqrtSoftplus };

enum class Logits : uint8_t {
  // The caller gives ids and weights, and the rest of the routing is unused.
  kNone,
  // The kernel makes them, in FP32.
  kOwn,
  // The caller's, in any floating-point type.
  kGiven,
};

struct RoutingConfig {
  int num_experts;
  int top_k;
  Logits logits;
  ScoreKind score;
  bool has_selection_bias;
  bool normalize;
  float norm_min;
  float norm_eps;
  float scale;
  int num_groups;
  int top_groups;
  int group_top;
};

struct InputConfig {
  // e4m3 if the caller has quantised it.
  Element x;
  // Zero without a router.
  int router_width;
  Element router_input;
  Element router_weight;
  bool has_logit_bias;
  Element logit_bias;
  Element shared_gate;
  // The rows of the inputs and of these weights all start on multiples of 16 bytes.
  bool aligned;

  constexpr bool has_router() const { return router_width > 0; }
  constexpr bool suits_wgmma() const {
    return aligned && router_input == Element::kBF16 && router_weight == Element::kBF16;
  }
};

// How activations lie in the workspace. rows.cuh has the two orders that suit packed weights.
enum class RowForm : uint8_t { kFp8, kBf16, kBf16ForBytes, kBf16ForNibbles };

enum class WeightLayout : uint8_t {
  kRows,
  // Transposed: the weights of one depth are adjacent.
  kColumns,
  // The same, with gate and up alternating.
  kPairedColumns,
};

struct ProjectionConfig {
  WeightLayout layout;
  Element scale;
  // With FP8 activations: the scales are applied after the main loop, and not in each step.
  bool scales_whole_rows;

  constexpr bool operator==(const ProjectionConfig&) const = default;
};

enum class Formula : uint8_t { kSwiGlu, kGeGlu, kGeGluTanh, kRelu2, kSitu };

struct ActivationConfig {
  Formula formula;
  math::ActivationParams swiglu;
  // Zero for none.
  float gate_cap;
  float up_cap;

  constexpr bool operator==(const ActivationConfig& other) const {
    const math::ActivationParams& theirs = other.swiglu;
    return formula == other.formula && gate_cap == other.gate_cap && up_cap == other.up_cap &&
           swiglu.alpha == theirs.alpha && swiglu.up_bias == theirs.up_bias &&
           swiglu.has_clamp == theirs.has_clamp && swiglu.clamp == theirs.clamp &&
           swiglu.clamp_after == theirs.clamp_after;
  }
};

// All that shapes the code of a tile.
struct BankKind {
  Element weights;
  RowForm rows;
  ProjectionConfig gate_up;
  ProjectionConfig down;
  ActivationConfig activation;
  bool weight_on_input;

  constexpr bool has_gate() const { return activation.formula != Formula::kRelu2; }
  // Its weights are FP8 or 4-bit, and are expanded in registers.
  constexpr bool is_packed() const { return rows != RowForm::kFp8 && rows != RowForm::kBf16; }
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
  bool has_shared_gate;
  bool has_expert_map;
  float output_scale;
  PeersConfig peers;

  constexpr bool may_split_tiles() const {
    return routed.kind.is_packed() && shared.kind.is_packed() && peers.ranks == 0;
  }
};

}  // namespace moefuse::cuda
