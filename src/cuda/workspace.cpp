#include "cuda/workspace.h"

#include <algorithm>
#include <bit>
#include <cstdint>

namespace moefuse::cuda {
namespace {

// Enough for the weights' traffic to be small beside the arithmetic.
constexpr int kMaxChunkTokens = 16384;
constexpr std::size_t kMaxWorkspaceBytes = std::size_t{3} << 30;

class Carver {
 public:
  explicit Carver(void* base) : base_(std::bit_cast<std::uintptr_t>(base)) {}

  template <typename T>
  T* take(std::size_t rows, std::size_t columns = 1) {
    T* const buffer = std::bit_cast<T*>(base_ + used_);
    used_ += (rows * columns * sizeof(T) + kAlignment - 1) / kAlignment * kAlignment;
    return buffer;
  }

  QuantizedRows take_quantized(int rows, int width) {
    return {take<std::uint8_t>(rows, padded_width(width)), take<float>(rows, scale_pitch(width))};
  }

  std::size_t used() const { return used_; }

 private:
  static constexpr std::size_t kAlignment = 256;

  std::uintptr_t base_;
  std::size_t used_ = 0;
};

}  // namespace

WorkspaceLayout lay_out_workspace(const RoutingConfig& routing, const ExpertsConfig& experts,
                                  int tokens, void* base) {
  const int slots = tokens * routing.top_k;
  const int shared_slots = experts.shared.width > 0 ? tokens : 0;
  // Each expert may end in a pair of tiles that are not full.
  const auto most_tiles = [](int rows, int num_experts) {
    return rows / kMaxSwappedTokens + 2 * std::min(rows, num_experts);
  };
  Carver carver(base);
  Workspace buffers{};
  BankBuffers& routed = buffers.banks[kRoutedBank];
  BankBuffers& shared = buffers.banks[kSharedBank];

  buffers.tokens_claimed = carver.take<std::uint32_t>(1);
  buffers.tokens_routed = carver.take<std::uint32_t>(1);
  buffers.queue_head = carver.take<std::uint32_t>(1);
  buffers.finished_down = carver.take<std::uint32_t>(1);
  routed.finished_gate_up = carver.take<std::uint32_t>(most_tiles(slots, routing.num_experts));
  shared.finished_gate_up = carver.take<std::uint32_t>(most_tiles(shared_slots, 1));
  const int listed_experts = tokens > kMaxSelfRoutedTokens ? routing.num_experts : 0;
  buffers.expert_counts = carver.take<std::uint32_t>(listed_experts, kCounterStride);
  buffers.counters = buffers.tokens_claimed;
  buffers.num_counters = static_cast<int>(carver.used() / sizeof(std::uint32_t));

  // The router's ids are distinct. The caller's may all name one expert.
  buffers.slot_capacity = routing.from_logits ? tokens : slots;
  buffers.expert_slots = carver.take<std::int32_t>(listed_experts, buffers.slot_capacity);
  buffers.logits = carver.take<float>(routing.from_logits ? tokens : 0, routing.num_experts);
  buffers.ids = carver.take<std::int32_t>(slots);
  buffers.weights = carver.take<float>(slots);
  buffers.input = carver.take_quantized(tokens, experts.hidden);

  const int output_pitch = round_up(experts.hidden, kTileWeightRows);
  routed.intermediate = carver.take_quantized(slots, experts.routed.width);
  routed.outputs = carver.take<std::uint16_t>(slots, output_pitch);
  shared.intermediate = carver.take_quantized(shared_slots, experts.shared.width);
  shared.outputs = carver.take<std::uint16_t>(shared_slots, output_pitch);
  return {buffers, carver.used()};
}

int max_chunk_tokens(const RoutingConfig& routing, const ExpertsConfig& experts) {
  int tokens = kMaxChunkTokens;
  while (tokens > 1 &&
         lay_out_workspace(routing, experts, tokens, nullptr).bytes > kMaxWorkspaceBytes) {
    tokens /= 2;
  }
  return tokens;
}

}  // namespace moefuse::cuda
