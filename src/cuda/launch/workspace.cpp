#include "cuda/launch/workspace.h"

#include <algorithm>
#include <bit>
#include <cstdint>

#include "cuda/runtime/scratch.h"

namespace moefuse::cuda {
namespace {

static_assert(sizeof(std::uint32_t) * (kMaxChunkTokens * (kMaxTopK + 1) / kMaxSwappedTokens +
                                       kMaxExperts * (kCounterStride + 1)) <
                  kMaxCounterBytes * 3 / 4,
              "the counters fit, with room for their alignment");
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

  Rows take_rows(RowForm form, int rows, int width) {
    return {take<std::uint8_t>(rows, row_bytes(form, width)),
            take<float>(is_fp8(form) ? rows : 0, scale_pitch(width))};
  }

  std::size_t used() const { return used_; }

 private:
  static constexpr std::size_t kAlignment = kScratchAlignment;

  std::uintptr_t base_;
  std::size_t used_ = 0;
};

}  // namespace

WorkspaceLayout lay_out_workspace(const KernelConfig& config, int tokens, bool ids_may_repeat,
                                  WorkspaceBase base) {
  const RoutingConfig& routing = config.routing;
  const ExpertsConfig& experts = config.experts;
  const bool has_peers = experts.peers.ranks > 0;
  const int slots = tokens * routing.top_k;
  // Those that the experts here may get.
  const int all_tokens = tokens * std::max(experts.peers.ranks, 1);
  const int all_slots = all_tokens * routing.top_k;
  const int shared_slots = experts.shared.width > 0 ? tokens : 0;
  // Each expert may end in a tile that is not full.
  const auto most_tiles = [](int rows, int num_experts) {
    return rows / kMaxSwappedTokens + std::min(rows, num_experts);
  };
  Carver carver(base.counters);
  Workspace buffers{};
  BankBuffers& routed = buffers.banks[kRoutedBank];
  BankBuffers& shared = buffers.banks[kSharedBank];

  buffers.blocks_left = carver.take<std::uint32_t>(1);
  for (WorkCounters* work : {&buffers.prepare, &buffers.dispatch, &buffers.collect}) {
    *work = {carver.take<std::uint32_t>(1), carver.take<std::uint32_t>(1)};
  }
  buffers.queue_head = carver.take<std::uint32_t>(1);
  buffers.finished_down = carver.take<std::uint32_t>(1);
  routed.finished_gate_up = carver.take<std::uint32_t>(most_tiles(all_slots, experts.num_experts));
  shared.finished_gate_up = carver.take<std::uint32_t>(most_tiles(shared_slots, 1));
  const int listed_experts =
      has_peers || tokens > self_routed_tokens(routing.top_k) ? experts.num_experts : 0;
  buffers.expert_counts = carver.take<std::uint32_t>(listed_experts, kCounterStride);
  const std::size_t counter_bytes = carver.used();
  buffers.counters = base.counters;
  buffers.counter_vectors = static_cast<int>(counter_bytes / 16);
  carver = Carver(base.data);

  // What peers read and write comes first, where no rank's number of experts can move it.
  const RowForm routed_form = experts.routed.kind.rows;
  const int output_pitch = round_up(experts.hidden, kPanelRows);
  buffers.flags = carver.take<PeerFlags>(has_peers ? 1 : 0);
  buffers.ids = carver.take<std::int32_t>(slots);
  buffers.weights = carver.take<float>(slots);
  buffers.converted = carver.take_rows(routed_form, tokens, experts.hidden);
  routed.outputs = carver.take<std::uint16_t>(slots, output_pitch);

  // The router's ids are distinct. The caller's, or a map's, may all name one expert.
  buffers.slot_capacity = ids_may_repeat ? all_slots : all_tokens;
  buffers.expert_slots = carver.take<std::int32_t>(listed_experts, buffers.slot_capacity);
  buffers.logits =
      carver.take<float>(routing.logits == Logits::kOwn ? tokens : 0, routing.num_experts);
  buffers.shared_weights = carver.take<float>(config.input.has_shared_gate() ? tokens : 0);
  routed.input =
      has_peers ? carver.take_rows(routed_form, all_tokens, experts.hidden) : buffers.converted;
  routed.intermediate = carver.take_rows(routed_form, all_slots, experts.routed.width);

  const RowForm shared_form = experts.shared.kind.rows;
  shared.input = shared_form == routed_form ? buffers.converted
                                            : carver.take_rows(shared_form, tokens, experts.hidden);
  shared.intermediate = carver.take_rows(shared_form, shared_slots, experts.shared.width);
  shared.outputs = carver.take<std::uint16_t>(shared_slots, output_pitch);
  return {buffers, {counter_bytes, carver.used()}};
}

int max_chunk_tokens(const KernelConfig& config) {
  int tokens = kMaxChunkTokens;
  while (tokens * config.routing.top_k * config.experts.peers.ranks > kMaxChunkTokens * kMaxTopK)
    tokens /= 2;
  while (tokens > 1 && lay_out_workspace(config, tokens, true).size.bytes > kMaxWorkspaceBytes) {
    tokens /= 2;
  }
  return tokens;
}

}  // namespace moefuse::cuda
