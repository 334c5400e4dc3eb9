// The arguments of the layer's and the router's kernels.
#pragma once

#include "cuda/kernels/params/workspace.h"

namespace moefuse::cuda {

struct PeerParams {
  // From this rank's buffer to each rank's, in bytes.
  int64_t offsets[kMaxRanks];
  uint64_t timeout_ns;
  // In host memory. It gets `missing_rank`.
  uint32_t* status;
  // For each own expert, or null.
  int32_t* received;
  int rank;
  int first_expert;
};

// For each token, its row of a table. A token whose row is outside the table gets no expert.
struct RowChoice {
  Matrix rows;
  int64_t table_rows;
};

// Where each token's experts come from, and where they are reported.
struct ChoiceSource {
  Matrix logits;
  Matrix selection_bias;
  RowChoice bias_rows;
  // Ids to use in place of the best ones: a row for each token, or a table with `id_rows`.
  Matrix ids;
  RowChoice id_rows;
  // Used where there are no logits.
  Matrix weights;
  Matrix expert_scale;
  // Tokens that get no expert, and an output of zeros. May be null.
  const uint8_t* skip;

  Matrix recorded_ids;
  Matrix recorded_weights;
  uint64_t* counts;
};

struct RouteParams {
  ChoiceSource source;
  int tokens;
};

struct StridedBytes {
  const char* data;
  int64_t expert_stride;
  int64_t row_stride;
};

// The gate, up or down matrices of a bank. Strides count elements, and hide any interleaving.
struct MatrixWeights {
  // Bytes, as [E, rows, depth], or [E, depth, rows] if transposed. Hopper takes the first form.
  union {
    TensorMapBytes map;
    StridedBytes bytes;
  };
  const void* scales;
  int64_t scale_expert_stride;
  int64_t scale_row_stride;
  // [E, rows]
  void* bias;
  int64_t bias_expert_stride;
  // No format needs two of these, and a larger struct would slow every launch. Zero points have the
  // strides of the scales. The codes are for MXFP4's groups that FP8 cannot hold.
  union {
    const uint8_t* zero_points;
    const float* global_scales;
    const char* codes;
  };
  // Of the global scales, or of the codes.
  int64_t extra_expert_stride;
  // In vectors.
  int codes_row_stride;
  DType bias_type;
  uint8_t bias_stride;
  // A weight's row and column, shifted right by these, are its scale's.
  uint8_t scale_row_shift;
  uint8_t scale_column_shift;
};

constexpr int kGateMatrix = 0;
constexpr int kUpMatrix = 1;
constexpr int kDownMatrix = 2;

struct BankWeights {
  MatrixWeights matrices[3];
};

// A program without a shared expert defines it as 1.
#ifndef MOEFUSE_BANKS
#define MOEFUSE_BANKS kBanks
#endif

struct LayerParams {
  // For the methods on wgmma.
  TensorMapBytes router_input_map;
  TensorMapBytes router_weight_map;

  PeerParams peers;

  Matrix x;
  Matrix x_scales;
  Matrix router_input;
  Matrix router_weight;
  Matrix logit_bias;
  Matrix shared_gate;
  ChoiceSource source;
  // Each id's place among the experts here.
  const int32_t* expert_map;
  Workspace workspace;
  Matrix out;
  bool out_is_aligned;

  int tokens;

  LogitsMethod logits_method;
  // On mma, a tile may take fewer experts than it has room for.
  int logits_tile_experts;
  int logits_tiles;
  int input_items;
  // The sum of those two, which would take a register that the router's large tiles lack.
  int prepare_items;
  // Otherwise the tiles gather from x itself.
  bool converts_x;
  // The most tokens in a tile, and the most in an FP8 one that has its operands swapped.
  int tile_tokens;
  int swap_limit;
  // Launched in clusters of two blocks.
  bool paired;
  // How often the rows of each tile are halved among blocks: twice at most, and for down tiles
  // once. On Hopper, the first halves go to a pair.
  uint8_t gate_up_splits;
  uint8_t down_splits;
  // The down tiles in one item of the queue.
  int down_run;
  // On Hopper, the multiprocessors from this number on claim their first item after the others.
  uint16_t early_multiprocessors;
  // A bank's weights that have a single reader are loaded as evict-first.
  bool streams_weights[kBanks];
  // Steps of the first tiles that are fetched into L2 while the tokens are being routed.
  int warm_steps;
  // The combine drops the slots' outputs from L2, so that they are never written to memory.
  bool discards_outputs;

  // Last, so that a kernel can declare fewer than the host has. A launch copies only those, and
  // takes the host less time.
  BankWeights banks[MOEFUSE_BANKS];
};

}  // namespace moefuse::cuda
