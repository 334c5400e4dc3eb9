// Ranks compare their specs as text, a line for each field.
#include "distributed/agreement.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <atomic>
#include <cstring>
#include <sstream>
#include <string>

#include "core/fail.h"
#include "distributed/wire.h"

namespace moefuse {
namespace {

constexpr std::size_t kMostWords = 1024;

std::string text_of(const auto& value) { return fmt::format("{}", value); }
std::string text_of(const Tensor& tensor) {
  return fmt::format("{} {}", to_string(tensor.dtype), to_string(tensor.shape));
}
template <typename T>
std::string text_of(const std::optional<T>& value) {
  return value ? text_of(*value) : "none";
}

// Ranks hold different numbers of them.
std::optional<Tensor> one_expert(std::optional<Tensor> tensor) {
  if (tensor && tensor->rank() > 0) tensor->shape[0] = 1;
  return tensor;
}

class Description {
 public:
  Description(const LayerSpec& shard, std::string_view settings) {
    const Routing& routing = shard.routing;
    add("device", shard.experts.gate_up.device.kind == DeviceKind::kCpu ? "cpu" : "cuda");
    add("num_experts", routing.num_experts);
    add("top_k", routing.top_k);
    add("score", to_string(routing.score));
    add("normalize, norm_min, norm_eps", routing.normalize, routing.norm_min, routing.norm_eps);
    add("scale", routing.scale);
    add("num_groups, top_groups, group_top", routing.num_groups, routing.top_groups,
        routing.group_top);
    add("router_weight", shard.router_weight, shard.router_has_own_input);
    add("selection_bias, logit_bias", shard.selection_bias, shard.logit_bias);
    add("expert_scale, expert_table", shard.expert_scale, shard.expert_table);
    add("shared, shared_gate", shard.shared.has_value(), shard.shared_gate);
    add_experts("", shard.experts);
    if (shard.shared) add_experts("shared.", *shard.shared);
    add("settings", settings);
  }

  const std::string& text() const { return text_; }

 private:
  void add(std::string_view name, const auto&... values) {
    text_ += fmt::format("{}: {}\n", name, fmt::join({text_of(values)...}, ", "));
  }

  void add_experts(const std::string& prefix, const ExpertsSpec& experts) {
    const Activation& f = experts.activation;
    add(prefix + "gate_up", one_expert(experts.gate_up), one_expert(experts.gate_up_scale),
        one_expert(experts.gate_up_bias));
    add(prefix + "up", one_expert(experts.up), one_expert(experts.up_scale),
        one_expert(experts.up_bias));
    add(prefix + "down", one_expert(experts.down), one_expert(experts.down_scale),
        one_expert(experts.down_bias));
    add(prefix + "activation", to_string(f.kind), f.alpha, f.up_bias, f.clamp, f.clamp_after,
        f.gate_cap, f.up_cap);
    add(prefix + "precise, weight_on_input", experts.precise, experts.weight_on_input);
    add(prefix + "identity_experts", experts.identity_experts);
    add(prefix + "output_scale", experts.output_scale);
  }

  std::string text_;
};

}  // namespace

std::int32_t distributed::agree(const LayerSpec& shard, std::string_view settings,
                                Collectives& collectives, Stream stream) {
  static std::atomic<std::uint32_t> layers_so_far = 0;
  const std::string text = Description(shard, settings).text();
  std::vector<std::int32_t> words(kMostWords);
  if (text.size() >= (kMostWords - 1) * sizeof(words[0])) {
    fail("settings: expected a few words, got {} characters", settings.size());
  }
  std::memcpy(words.data(), text.data(), text.size());
  words.back() = static_cast<std::int32_t>(layers_so_far++ % (1U << kLayerNumberBits));
  const Wire wire(collectives, shard.experts.gate_up.device, stream);
  const std::vector<std::int32_t> all = wire.gather_from_all(words);
  wire.finish();

  for (int rank = 1; rank < wire.rank().count; ++rank) {
    std::istringstream first(reinterpret_cast<const char*>(all.data()));
    std::istringstream other(reinterpret_cast<const char*>(&all[rank * kMostWords]));
    for (std::string ours, theirs; std::getline(first, ours) && std::getline(other, theirs);) {
      if (ours == theirs) continue;
      fail("group: expected one layer on all ranks, got '{}' on rank 0 and '{}' on rank {}", ours,
           theirs, rank);
    }
  }
  return all[kMostWords - 1];
}

void require_agreement(const LayerSpec& shard, std::string_view settings, Collectives& collectives,
                       Stream stream) {
  distributed::agree(shard, settings, collectives, stream);
}

}  // namespace moefuse
