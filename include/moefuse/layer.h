// The operations. On a GPU they are queued on `stream` and never wait for it, so they can be
// captured in a CUDA graph. All may be called from several threads at once.
#pragma once

#include <filesystem>
#include <memory>
#include <optional>

#include "moefuse/spec.h"
#include "moefuse/tensor.h"

namespace moefuse {

namespace detail {
class Runner;
}

/// Each token's experts, best first.
struct Choice {
  /// [T, k]. Written as I32; read as I32 or I64.
  Tensor ids = {};
  /// [T, k]. Written as F32; read as F32, F16 or BF16.
  Tensor weights = {};
};

/// Fills `choice` from `logits` ([T, E]; F32, F16 or BF16) and `selection_bias` ([E], F32).
void route(const Tensor& logits, const Routing& routing,
           const std::optional<Tensor>& selection_bias, const Choice& choice, Stream stream = {});

/// The experts and the weighted sum, for callers that do their own routing.
class Experts {
 public:
  explicit Experts(ExpertsSpec spec);

  /// `x` and `out` are [T, H], both F32, F16 or BF16, and `out` may be `x`. Ids may repeat, and
  /// one outside `[0, E)` adds nothing.
  void operator()(const Tensor& x, const Choice& choice, const Tensor& out,
                  Stream stream = {}) const;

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

  /// One layer of a checkpoint folder; without `layer`, its first MoE layer.
  static Layer from_pretrained(const std::filesystem::path& folder,
                               std::optional<int> layer = std::nullopt, Device device = {});

  /// `x` and `out` are [T, H], both F32, F16 or BF16, and `out` may be `x`.
  void operator()(const Tensor& x, const Tensor& out, Stream stream = {}) const;

  /// The router alone: the choice that `operator()` makes for `x`, to the bit.
  void route(const Tensor& x, const Choice& choice, Stream stream = {}) const;

  /// Compiles and loads the kernels for inputs of `dtype`, which the first call does otherwise.
  void warm(DType dtype = DType::kBF16) const;

  const LayerSpec& spec() const { return spec_; }
  Device device() const { return spec_.router_weight.device; }

 private:
  LayerSpec spec_;
  std::shared_ptr<const detail::Runner> runner_;
};

}  // namespace moefuse
