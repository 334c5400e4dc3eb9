// The operations. On a GPU they are queued on `stream` and never wait for it, so they can be
// captured in a CUDA graph. All may be called from several threads at once.
#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <span>

#include "moefuse/spec.h"
#include "moefuse/tensor.h"

namespace moefuse {

namespace detail {
class RouterRunner;
class Runner;
}  // namespace detail

/// Each token's experts, best first.
struct Choice {
  /// [T, k]. I32 or I64.
  Tensor ids = {};
  /// [T, k]. Written as F32; read as F32, F16 or BF16.
  Tensor weights = {};
};

/// What one call of a layer may read and write beside `x` and `out`, on the layer's device.
struct Extras {
  /// [T, router width]. F32, F16 or BF16. The router reads this in place of `x`.
  std::optional<Tensor> router_input = {};
  /// [T], I32 or I64: rows of `expert_table`. A token outside the table gets no routed expert.
  std::optional<Tensor> token_ids = {};
  /// [T], I32 or I64: rows of `selection_bias`, or row 0 without this. A token outside the bias
  /// gets no routed expert.
  std::optional<Tensor> bias_rows = {};
  /// [T, k], I32 or I64: ids to use in place of the router's choice. The router still weighs them.
  std::optional<Tensor> replay = {};
  /// Receives the ids and weights that were used. A skipped slot has id -1 and weight 0.
  std::optional<Choice> record = {};
  /// [routing.num_experts], I64. Each expert's entry grows by the slots that went to it.
  std::optional<Tensor> counts = {};
  /// [T, E]. F32, F16 or BF16. For a layer without a router weight, which needs them.
  std::optional<Tensor> logits = {};
  /// [T], bool. A row that it marks comes out as zeros whatever it holds, and all its slots are
  /// skipped.
  std::optional<Tensor> skip = {};
  /// GPU memory to use in place of the library's own: at least `scratch_bytes`, starting on a
  /// multiple of 256 bytes. It may hold anything, and is free again in the order of the stream.
  std::span<std::byte> scratch = {};
};

/// Frees the GPU scratch memory that calls without `Extras::scratch` have left, as the end of the
/// last layer also does. It waits for the GPUs. What a live CUDA graph uses is kept.
void release_scratch();

/// Fills `choice` from `logits` ([T, E]; F32, F16 or BF16) and `selection_bias` ([E], F32).
void route(const Tensor& logits, const Routing& routing,
           const std::optional<Tensor>& selection_bias, const Choice& choice, Stream stream = {});

/// The experts and the weighted sum, for callers that do their own routing.
class Experts {
 public:
  explicit Experts(ExpertsSpec spec);

  /// `x` and `out` are [T, H], both F32, F16 or BF16, and `out` may be `x`. Ids may repeat, and
  /// one outside `[0, spec().num_ids())` adds nothing. `extras` may have `skip` and `scratch`.
  void operator()(const Tensor& x, const Choice& choice, const Tensor& out, Stream stream = {},
                  const Extras& extras = {}) const;

  /// Compiles and loads the kernels for `top_k` slots to a token and inputs of `dtype`, which the
  /// first such call does otherwise.
  void warm(int top_k, DType dtype = DType::kBF16) const;

  /// What `Extras::scratch` needs for any call of up to `tokens` tokens. Zero on the CPU.
  std::size_t scratch_bytes(std::int64_t tokens, int top_k) const;

  const ExpertsSpec& spec() const { return spec_; }
  Device device() const { return spec_.gate_up.device; }

 private:
  ExpertsSpec spec_;
  std::shared_ptr<const detail::Runner> runner_;
};

/// Router, experts and combine.
class Layer {
 public:
  explicit Layer(LayerSpec spec);

  /// One layer of a checkpoint folder; without `layer`, its first MoE layer. `activations` are for
  /// the routed experts, and for a shared one in MXFP4.
  static Layer from_pretrained(const std::filesystem::path& folder,
                               std::optional<int> layer = std::nullopt, Device device = {},
                               std::optional<ActivationFormat> activations = std::nullopt);

  /// `x` and `out` are [T, H], both F32, F16 or BF16, and `out` may be `x`.
  void operator()(const Tensor& x, const Tensor& out, Stream stream = {},
                  const Extras& extras = {}) const;

  /// The router alone: the choice that `operator()` makes for `x` and `extras`, to the bit.
  /// `choice` takes the place of `extras.record`.
  void route(const Tensor& x, const Choice& choice, Stream stream = {},
             const Extras& extras = {}) const;

  /// Compiles and loads the kernels for inputs of `dtype`, which the first call does otherwise.
  void warm(DType dtype = DType::kBF16) const;

  /// What `Extras::scratch` needs for any call of up to `tokens` tokens. Zero on the CPU.
  std::size_t scratch_bytes(std::int64_t tokens) const;

  const LayerSpec& spec() const { return spec_; }
  Device device() const { return spec_.experts.gate_up.device; }

 private:
  LayerSpec spec_;
  std::shared_ptr<const detail::Runner> runner_;
  std::shared_ptr<const detail::RouterRunner> router_;
};

}  // namespace moefuse
