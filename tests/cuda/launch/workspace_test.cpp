#include "cuda/launch/workspace.h"

#include <gtest/gtest.h>

#include <bit>
#include <cstdint>

#include "cuda/launch/configs.h"
#include "presets/presets.h"

namespace moefuse::cuda {
namespace {

KernelConfig config_of(const LayerParts& parts, int top_k) {
  return kernel_config(parts, {DType::kBF16, DType::kBF16, top_k, true});
}

TEST(Workspace, GrowsWithTheSlotsAndStaysWithin32BitOffsets) {
  for (const std::string& name : checkpoint::preset_names()) {
    const LayerSpec spec = checkpoint::preset_shapes(name);
    const std::size_t k = spec.routing.top_k;
    for (const LayerParts& parts : {LayerParts(spec), LayerParts(spec.experts)}) {
      const KernelConfig config = config_of(parts, spec.routing.top_k);
      const ExpertsConfig& experts = config.experts;
      for (const int tokens : {1, 32, 33, 512, max_chunk_tokens(config)}) {
        const std::size_t bytes = lay_out_workspace(config, tokens, !parts.router).size.bytes;
        EXPECT_LE(bytes, 3 * tokens * k * (experts.hidden + experts.routed.width) + 16'000'000)
            << name << " at " << tokens;
        EXPECT_LT(bytes, std::size_t{1} << 32);
      }
    }
  }
}

TEST(Workspace, WideLayersGetShorterChunks) {
  KernelConfig config{given_choice_config(1024, {DType::kBF16, DType::kBF16, 32, true}), {}};
  config.experts.hidden = config.experts.routed.width = 16384;
  config.experts.num_experts = 1024;
  EXPECT_EQ(max_chunk_tokens(config), 1024);
}

TEST(Workspace, EveryCounterLiesInTheSpanThatIsZeroed) {
  const LayerSpec spec = checkpoint::preset_shapes("deepseek-v3");
  const Workspace buffers = lay_out_workspace(config_of(LayerParts(spec), 8), 960, false).buffers;
  const auto word = [](const void* pointer) { return std::bit_cast<std::intptr_t>(pointer) / 4; };
  const auto expect_zeroed = [&](const std::uint32_t* first, int count) {
    EXPECT_GE(word(first), word(buffers.counters));
    EXPECT_LE(word(first) + count, word(buffers.counters) + 4 * buffers.counter_vectors);
  };
  for (const std::uint32_t* counter :
       {buffers.blocks_left, buffers.prepare.claimed, buffers.prepare.finished,
        buffers.dispatch.claimed, buffers.dispatch.finished, buffers.queue_head}) {
    expect_zeroed(counter, 1);
  }
  expect_zeroed(buffers.finished_down, 1);
  expect_zeroed(buffers.banks[kRoutedBank].finished_gate_up, 256 + 120);
  expect_zeroed(buffers.banks[kSharedBank].finished_gate_up, 15);
  expect_zeroed(buffers.expert_counts, 256 * kCounterStride);
}

}  // namespace
}  // namespace moefuse::cuda
