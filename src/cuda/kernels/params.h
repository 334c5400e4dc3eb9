// The kernels' arguments, and the sizes that they share with the host that fills them in.
#pragma once

#include "math/activation.h"
#include "math/portable.h"

namespace moefuse::cuda {

constexpr int ceil_div(int value, int divisor) { return (value + divisor - 1) / divisor; }
constexpr int round_up(int value, int multiple) { return ceil_div(value, multiple) * multiple; }
constexpr int smaller(int a, int b) { return a < b ? a : b; }
constexpr int larger(int a, int b) { return a > b ? a : b; }

constexpr int kWarpSize = 32;

// The depth of one step of a GEMM, which is also the span of a scale.
constexpr int kBlock = 128;
// A tile multiplies two halves of 128 weight rows each: gate and up rows of the same columns, or
// two adjacent blocks of the down projection.
constexpr int kHalves = 2;
constexpr int kTileWeightRows = kHalves * kBlock;
constexpr int kTileTokens = 128;
// The widest tile that can have its operands swapped.
constexpr int kMaxSwappedTokens = 96;
// Activation scales travel in 16-byte pieces.
constexpr int kScalesPerPiece = 4;

constexpr int padded_width(int width) { return round_up(width, kBlock); }
constexpr int scale_pitch(int width) { return round_up(ceil_div(width, kBlock), kScalesPerPiece); }

// Up to this many tokens, every block of the expert kernel routes them all for itself, which is
// quicker than sharing them out and waiting for each other.
constexpr int kMaxSelfRoutedTokens = 24;
// Counters that many blocks add to get a 32-byte sector each.
constexpr int kCounterStride = 8;

constexpr int kExpertsThreads = 384;
constexpr int kExpertsSharedBytes = 227 * 1024;
constexpr int kRouteWarps = 4;

// How a block of the first kernel divides the router GEMM.
struct LogitsTiling {
  int tokens;
  int experts;
  int warps;
  // Dynamic shared memory.
  int shared_bytes;
};
// On mma, for any format.
constexpr LogitsTiling kSmallMmaLogits = {16, 8, 16, 0};
constexpr LogitsTiling kLargeMmaLogits = {32, 32, 8, 0};
// On wgmma, for aligned BF16.
constexpr LogitsTiling kSmallWgmmaLogits = {64, 32, 4, 97 * 1024};
constexpr LogitsTiling kLargeWgmmaLogits = {128, 128, 8, 193 * 1024};
// The router GEMM sums runs of this many products from zero, then adds the runs in order. Every
// tiling keeps to that, and so gives the same bits.
constexpr int kLogitsRun = 256;
// Groups of 128 inputs that one warp of the first kernel quantises at once.
constexpr int kGroupsPerWarp = 16;

enum class Element : uint8_t { kF32, kF16, kBF16, kI32, kI64 };

// A caller's matrix, or vector. Null `data` means that it is absent.
struct Matrix {
  void* data;
  int64_t row_stride;
  Element element;
};

struct alignas(64) TensorMapBytes {
  uint64_t opaque[16];
};

// FP8 activations, one row for each token or slot.
struct QuantizedRows {
  // [rows, padded_width]
  uint8_t* values;
  // [rows, scale_pitch]
  float* scales;
};

// A bank is a set of experts of one width: the routed ones, or the shared one. A slot is one token
// sent to one expert: number `token * k + choice` in the routed bank and `token` in the shared.
constexpr int kRoutedBank = 0;
constexpr int kSharedBank = 1;
constexpr int kBanks = 2;

struct BankBuffers {
  QuantizedRows intermediate;
  // BF16 [slots, H rounded up to 256], in the column order that outputs.cuh describes.
  uint16_t* outputs;
  // For each token tile, how many of its gate/up tiles are in memory.
  uint32_t* finished_gate_up;
};

// Scratch memory for one call. Nothing in it outlives the call.
struct Workspace {
  // The span that holds every counter. The first kernel zeroes it.
  uint32_t* counters;
  int num_counters;
  uint32_t* tokens_claimed;
  uint32_t* tokens_routed;
  uint32_t* queue_head;
  uint32_t* finished_down;
  // [E, kCounterStride]
  uint32_t* expert_counts;

  // [E, slot_capacity]: each expert's slots, in order of arrival. No result depends on that order.
  int32_t* expert_slots;
  int slot_capacity;
  // [T, E]
  float* logits;
  // [T, k], with -1 for a skipped slot.
  int32_t* ids;
  float* weights;
  QuantizedRows input;
  BankBuffers banks[kBanks];
};

// Where each token's experts come from: logits and a bias, or else the caller's ids and weights.
struct ChoiceSource {
  Matrix logits;
  const float* selection_bias;
  Matrix ids;
  Matrix weights;
};

struct RouteParams {
  ChoiceSource source;
  Matrix ids;
  Matrix weights;
  int tokens;
};

struct PrepareParams {
  Matrix x;
  Matrix router_weight;
  Matrix logit_bias;
  Workspace workspace;
  int tokens;
  // The blocks after these quantise x. If there are none, these do.
  int logits_blocks;
};

struct BoxedPrepareParams {
  TensorMapBytes x;
  TensorMapBytes router_weight;
  PrepareParams common;
};

struct ProjectionWeights {
  // Bytes, as [E, rows, depth].
  TensorMapBytes map;
  const float* scales;
  int64_t scale_expert_stride;
  int64_t scale_row_stride;
  Matrix bias;
};

struct BankWeights {
  ProjectionWeights gate_up;
  ProjectionWeights down;
};

struct ExpertsParams {
  BankWeights banks[kBanks];
  ChoiceSource source;
  Workspace workspace;
  Matrix out;
  int tokens;
  // The most tokens in a tile, and the most in one that has its operands swapped.
  int tile_tokens;
  int swap_limit;
  // Launched in clusters of two blocks, which divide the tokens and share the weights.
  bool paired;
  bool out_is_aligned;
};

enum class ScoreKind : uint8_t { kSoftmax, kSigmoid, kSqrtSoftplus };

// The compile-time parameters. Each program defines those that it needs, as `kRouting`, `kInput`
// and `kExperts`, ahead of the kernel's header.
struct RoutingConfig {
  int num_experts;
  int top_k;
  // False when the caller gives ids and weights, and then the rest is unused.
  bool from_logits;
  Element logits;
  ScoreKind score;
  bool has_selection_bias;
  bool normalize;
  float norm_min;
  float norm_eps;
  float scale;
  int num_groups;
  int top_groups;
  int group_top;
};

struct InputConfig {
  int hidden;
  // Zero without a router.
  int num_logits;
  Element x;
  Element router_weight;
  // Rows of x and of the router's weight start on multiples of 16 bytes.
  bool aligned;
};

struct BankConfig {
  // Zero for a bank that is absent.
  int width;
  math::ActivationParams activation;
};

struct ExpertsConfig {
  int hidden;
  BankConfig routed;
  BankConfig shared;
  bool has_bias;
};

}  // namespace moefuse::cuda
