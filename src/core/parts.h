// The parts of a layer as the back ends take them. A spec is turned into these once, at the door.
#pragma once

#include <optional>
#include <vector>

#include "core/format.h"
#include "moefuse/spec.h"

namespace moefuse {

// Whether it is the last axis but one whose elements are adjacent, and not the last.
bool is_transposed(const Tensor& tensor);

// The weights that share one scale.
struct ScaleBlock {
  std::int64_t rows = 0;
  std::int64_t columns = 0;
};

// One matrix of each expert, [E, rows, columns], with what goes with it.
struct Projection {
  // Of the spec's field.
  std::string_view name;
  Tensor weights;
  std::optional<Tensor> scales = {};
  std::optional<Tensor> bias = {};
  std::optional<Tensor> zero_points = {};
  // [E, 1], or [E, 2] where the rows are gate's and up's.
  std::optional<Tensor> global_scale = {};
  // Nothing without scales, or if their shape fits no block.
  std::optional<ScaleBlock> block = {};

  const Format& format() const {
    return *find_format(weights.dtype, scales ? scales->dtype : DType::kF32);
  }
  std::int64_t rows() const { return weights.shape[1]; }
  std::int64_t columns() const { return weights.shape[2] * values_per_element(weights.dtype); }
};

// As the spec holds them: gate_up, up if that lies apart, and down. Only their codes need be valid.
std::vector<Projection> stored_projections(const ExpertsSpec& spec);

// Experts of one width: the routed ones, or the shared one.
struct Bank {
  explicit Bank(const ExpertsSpec& spec);

  int num_experts() const { return static_cast<int>(down.weights.shape[0]); }
  int hidden_width() const { return static_cast<int>(down.rows()); }
  int expert_width() const { return static_cast<int>(down.columns()); }
  // Whether Hopper gives these experts 8-bit activations. Their products span 128 columns, so that
  // takes FP8 weights with no narrower scales: blocks of 128 x 128 or more, or else whole rows. If
  // asked, MXFP4 gets them too, since FP8 holds its codes times their scales exactly.
  bool takes_fp8_activations() const;

  // Views of their own rows. Without a gate, `gate` is `up`.
  Projection gate;
  Projection up;
  Projection down;
  // Gate and up as one matrix, where their rows alternate.
  std::optional<Projection> interleaved;
  Activation activation;
  bool precise;
  bool asks_for_fp8;
  bool weight_on_input;
  int identity_experts;
  int num_ids;
  std::optional<Tensor> expert_map;
  float output_scale;
};

// A loaded layer as `from_pretrained` returns it.
LayerSpec with_activations(LayerSpec spec, std::optional<ActivationFormat> format);

// All that weighs a token's experts.
struct Router {
  explicit Router(const LayerSpec& spec);

  // Nothing if each call brings logits.
  std::optional<Tensor> weight;
  Routing routing;
  std::optional<Tensor> selection_bias;
  std::optional<Tensor> logit_bias;
  std::optional<Tensor> expert_scale;
  std::optional<Tensor> expert_table;
  std::optional<Tensor> shared_gate;
};

struct LayerParts {
  explicit LayerParts(const ExpertsSpec& spec) : routed(spec) {}
  explicit LayerParts(const LayerSpec& spec)
      : router(spec), routed(spec.experts), shared(spec.shared) {}

  // Nothing for experts alone.
  std::optional<Router> router;
  Bank routed;
  std::optional<Bank> shared;
};

}  // namespace moefuse
