// What the experts need of x: its rows in each bank's form, and the shared expert's weights.
#pragma once

#include "cuda/kernels/formats/rows.cuh"
#include "cuda/kernels/queue/tile.cuh"
#include "cuda/kernels/routing/mma_logits.cuh"

namespace moefuse::cuda {

constexpr int kRowGroups = ceil_div(kHidden, kGroupValues);

// Groups are numbered through all the tokens, and this warp takes `kGroupsPerWarp` of them.
template <int kBank>
MOEFUSE_INLINE void convert_groups(const LayerParams& params, int first_group) {
  constexpr RowForm kForm = BankFormat<kBank>::kRows;
  constexpr int kGroupsAtOnce = kWarpSize / kLanesPerGroup;
  constexpr int kRounds = kGroupsPerWarp / kGroupsAtOnce;
  using Values = Packed<kInput.x, kValuesPerLane>;
  const auto index = [&](int round) {
    return first_group + round * kGroupsAtOnce + lane_index() / kLanesPerGroup;
  };

  const Workspace& workspace = params.workspace;
  const Rows& rows = kBank == kRoutedBank ? workspace.converted : workspace.banks[kBank].input;

  Values values[kRounds] = {};
#pragma unroll
  for (int round = 0; round < kRounds; ++round) {
    const int token = index(round) / kRowGroups;
    const int column = index(round) % kRowGroups * kGroupValues + first_column_in_group(kForm);
    if (token < params.tokens && column < kHidden) {
      values[round] =
          Values::template load<kInput.aligned>(address_of(params.x, kInput.x, token, column));
    }
  }
  // Or ptxas works out the places while the loads' addresses are still alive, and spills.
  if constexpr (kHasShared) first_group = opaque(first_group);
#pragma unroll
  for (int round = 0; round < kRounds; ++round) {
    const int token = index(round) / kRowGroups;
    const int group = index(round) % kRowGroups;
    const GroupPlace place = place_of(rows, kForm, kHidden, token, group);
    if constexpr (kInput.x != DType::kF8E4M3) {
      store_group<kForm>(values[round], place, token < params.tokens);
    } else {
      const bool exists = token < params.tokens;
      const float scale = exists ? load_float(params.x_scales, DType::kF32, token, group) : 0.0F;
      store_fp8_words<kForm>(values[round].words, scale, place, exists);
    }
  }
}

// The warps of all `input_items` take the groups, and then the tokens, in turn.
MOEFUSE_INLINE void prepare_inputs(const LayerParams& params, int item) {
  const int warps = params.input_items * kLayerWarps;
  const int warp = item * kLayerWarps + warp_index();
  const int groups = params.converts_x ? params.tokens * kRowGroups : 0;
#pragma unroll 1
  for (int first = warp * kGroupsPerWarp; first < groups; first += warps * kGroupsPerWarp) {
    if constexpr (BankFormat<kSharedBank>::kRows != BankFormat<kRoutedBank>::kRows) {
      convert_groups<kSharedBank>(params, first);
      // Or the two are mingled, and ptxas spills.
      first = opaque(first);
    }
    convert_groups<kRoutedBank>(params, first);
  }
  if constexpr (kInput.has_shared_gate()) {
    // From the last warp down, since with few tokens those have had no groups.
#pragma unroll 1
    for (int token = warps - 1 - warp; token < params.tokens; token += warps) {
      gate_shared_expert(params, token);
    }
  }
}

}  // namespace moefuse::cuda
