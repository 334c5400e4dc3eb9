// A call's scratch memory. launch/workspace.cpp lays it out.
#pragma once

#include "cuda/kernels/params/tiling.h"

namespace moefuse::cuda {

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

}  // namespace moefuse::cuda
