// The kernels' arguments, and the sizes that they share with the host that fills them in.
#pragma once

#include "cuda/kernels/params/config.h"

namespace moefuse::cuda {

constexpr int ceil_div(int value, int divisor) { return (value + divisor - 1) / divisor; }
constexpr int round_up(int value, int multiple) { return ceil_div(value, multiple) * multiple; }
constexpr int smaller(int a, int b) { return a < b ? a : b; }
constexpr int larger(int a, int b) { return a > b ? a : b; }

constexpr int kWarpSize = 32;
constexpr int kLayerWarps = 12;
constexpr int kLayerThreads = kLayerWarps * kWarpSize;
constexpr int kLayerSharedBytes = 227 * 1024;
constexpr int kRouteWarps = 4;

// Activations are stored in groups of this many, which in FP8 share a scale.
constexpr int kGroupValues = 128;
// A tile multiplies two halves of 128 weight rows each: gate and up rows of the same columns, or
// else two adjacent blocks of one matrix.
constexpr int kHalves = 2;
constexpr int kHalfRows = kGroupValues;
constexpr int kPanelRows = kHalves * kHalfRows;
constexpr int kTileTokens = 128;
// The widest FP8 tile that has its operands swapped.
constexpr int kMaxSwappedTokens = 64;
// Up to here, tiles of BF16 tokens have a loop of their own, and may be split and double their
// stages.
constexpr int kMaxNarrowTokens = 16;
// Activation scales travel in 16-byte vectors.
constexpr int kScalesPerVector = 4;
// Groups of x that one warp converts at once.
constexpr int kGroupsPerWarp = 16;

constexpr int group_bytes(RowForm form) {
  return form == RowForm::kFp8 ? kGroupValues : 2 * kGroupValues;
}
constexpr int row_bytes(RowForm form, int width) {
  return ceil_div(width, kGroupValues) * group_bytes(form);
}
constexpr int scale_pitch(int width) {
  return round_up(ceil_div(width, kGroupValues), kScalesPerVector);
}

constexpr int gate_up_panels_of(const BankConfig& bank) {
  return ceil_div(bank.width, bank.kind.has_gate() ? kHalfRows : kPanelRows);
}

// What one step of a tile takes of each weight row. Packed weights that are expanded take half as
// much as the others, because their tokens are the wider operand.
constexpr int step_bytes(RowForm form) {
  return form == RowForm::kFp8 || form == RowForm::kBf16 ? 128 : 64;
}
// A box of transposed weights is this many values on each side.
constexpr int kColumnBoxSide = 64;

// Up to this many tokens, every block routes them all for itself, which is quicker than sharing
// them out and waiting for each other.
constexpr int kMaxSelfRoutedTokens = 24;
// Counters that many blocks add to get a 32-byte sector each.
constexpr int kCounterStride = 8;

// mma takes any format, and wgmma takes aligned BF16.
enum class LogitsMethod : uint8_t { kSmallMma, kLargeMma, kSmallWgmma, kLargeWgmma };

constexpr bool is_on_wgmma(LogitsMethod method) { return method >= LogitsMethod::kSmallWgmma; }

// One block's share of the router GEMM.
struct LogitsTile {
  int tokens;
  int experts;

  constexpr int count(int all_tokens, int all_experts) const {
    return ceil_div(all_tokens, tokens) * ceil_div(all_experts, experts);
  }
};

constexpr LogitsTile tile_of(LogitsMethod method) {
  if (method == LogitsMethod::kSmallMma) return {16, 8};
  if (method == LogitsMethod::kLargeMma) return {32, 32};
  return method == LogitsMethod::kSmallWgmma ? LogitsTile{64, 32} : LogitsTile{128, 128};
}

// The host may narrow the smallest tile to this.
constexpr int kFewestTileExperts = 2;

// The router GEMM sums runs of this many products from zero, then adds the runs in order. Every
// method keeps to that, and so gives the same bits.
constexpr int kLogitsRun = 256;

// A caller's matrix, or vector. Null `data` means that it is absent.
struct Matrix {
  void* data;
  int64_t row_stride;
  Element element;
};

struct alignas(64) TensorMapBytes {
  uint64_t opaque[16];
};

// Activations in a `RowForm`, one row for each token or slot.
struct Rows {
  // [rows, row_bytes]
  uint8_t* values;
  // [rows, scale_pitch], in FP8 alone.
  float* scales;
};

// A bank is a set of experts of one width: the routed ones, or the shared one. A slot is one token
// sent to one expert: number `token * k + choice` in the routed bank and `token` in the shared.
constexpr int kRoutedBank = 0;
constexpr int kSharedBank = 1;
constexpr int kBanks = 2;

struct BankBuffers {
  // One buffer serves both banks if their forms agree.
  Rows input;
  Rows intermediate;
  // BF16 [slots, H rounded up to 256], in the column order that outputs.cuh describes.
  uint16_t* outputs;
  // For each token tile, how many of its gate/up tiles are in memory.
  uint32_t* finished_gate_up;
};

struct WorkCounters {
  uint32_t* claimed;
  uint32_t* finished;
};

constexpr int kMaxRanks = 16;

// All of a rank's buffer that outlives a call. The arrays have an entry that each rank writes.
struct PeerFlags {
  uint32_t finished_calls;
  uint32_t missing_rank;
  // The rank's ids, weights and rows are ready, for this many tokens.
  uint32_t arrived[kMaxRanks];
  int32_t tokens[kMaxRanks];
  // It has stored our slots' outputs, and reads nothing more of ours.
  uint32_t finished[kMaxRanks];
};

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

// Scratch memory for one call.
struct Workspace {
  // The 16-byte vectors that hold every counter. The kernel finds them zero, and leaves them so.
  void* counters;
  int counter_vectors;
  uint32_t* blocks_left;
  WorkCounters prepare;
  WorkCounters dispatch;
  WorkCounters collect;
  uint32_t* queue_head;
  uint32_t* finished_down;
  // [E, kCounterStride]: its slots, and then with peers how many of their rows are here.
  uint32_t* expert_counts;
  PeerFlags* flags;

  // [E, slot_capacity]: each expert's slots, in order of arrival. No result depends on that order.
  int32_t* expert_slots;
  int slot_capacity;
  // [T, E]
  float* logits;
  // [T, k], with -1 for a skipped slot.
  int32_t* ids;
  float* weights;
  // [T], with a shared gate alone.
  float* shared_weights;
  // x in the routed bank's form. Without peers, this is that bank's input.
  Rows converted;
  BankBuffers banks[kBanks];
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

// The gate, up or down matrices of a bank. Strides count elements, and hide any interleaving.
struct MatrixWeights {
  // Bytes, as [E, rows, depth], or [E, depth, rows] if transposed.
  TensorMapBytes map;
  const void* scales;
  int64_t scale_expert_stride;
  int64_t scale_row_stride;
  // [E, rows]
  Matrix bias;
  int bias_stride;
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

  // Those that get logits, those that get a shared weight, and those that go on to the experts.
  // Each is the call's number, or none.
  int router_tokens;
  int gate_tokens;
  int tokens;

  LogitsMethod logits_method;
  // On mma, a tile may take fewer experts than it has room for.
  int logits_tile_experts;
  int logits_tiles;
  int input_items;
  // The most tokens in a tile, and the most in an FP8 one that has its operands swapped.
  int tile_tokens;
  int swap_limit;
  // Launched in clusters of two blocks.
  bool paired;
  // Both blocks of a pair take the same tile, and each decodes half of its rows.
  bool splits_tiles;
  // Weights with a single reader are loaded as evict-first.
  bool streams_weights;
  // Steps of the first tiles that are fetched into L2 while the tokens are being routed.
  int warm_steps;
  // The combine drops the slots' outputs from L2, so that they are never written to memory.
  bool discards_outputs;

  // Last, so that a kernel can declare fewer than the host has. A launch copies only those, and
  // takes the host less time.
  BankWeights banks[MOEFUSE_BANKS];
};

}  // namespace moefuse::cuda
