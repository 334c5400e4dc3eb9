// The ring of stages in shared memory, which the feeding warps fill and the math warps empty.
// A stage is three areas of 128-byte rows. Each has 128 rows, or the last 64 if tiles have no more:
//
//                              weights[0]       weights[1]       tokens
//   16-bit, or FP8 tokens      first half       second half      tokens
//   8-bit, packed              both halves      -                tokens
//   4-bit                      both halves      tokens, part 0   tokens, part 1
//   two steps at once          first step       second step      16 tokens of each step and part
//   4-bit, with FP8 tokens     both halves      their scales     tokens
#pragma once

#include "cuda/kernels/epilogue/sums.cuh"

namespace moefuse::cuda {

struct Stage {
  SwizzledRows<kHalfRows> weights[kHalves];
  SwizzledRows<kMostTokens> tokens;
};

// As many as fit, up to four. The rest of the ring takes a kilobyte, and on Hopper its scales too.
constexpr int kStages =
    smaller(4, (kSharedBytes - sizeof(Board) - sizeof(Relay) - 1024) / sizeof(Stage));
static_assert(kStages >= 2);

// A tile's last stage may not be full.
template <typename F>
MOEFUSE_INLINE int steps_in_stage(int steps_left, int steps_per_stage) {
  return F::kIsPacked || F::kHasOneHalf ? min(steps_left, steps_per_stage) : 1;
}

// The first step of the stage that is `ahead` before the item's last, or -1.
template <typename F>
MOEFUSE_INLINE int claiming_step_of(const Tile& tile, int ahead) {
  const int per_stage = F::steps_per_stage(tile);
  return tile.ends_item ? max((F::steps(tile) - 1) / per_stage - ahead, 0) * per_stage : -1;
}

// Where the tokens lie in a stage, whose rows are counted from its start.
template <typename F>
struct TokenRows {
  MOEFUSE_INLINE explicit TokenRows(int steps_per_stage)
      : first(kPanelRows - (steps_per_stage > 1 ? 0 : F::kTokenParts - 1) * kMostTokens),
        per_part(steps_per_stage > 1 ? kMaxNarrowTokens : kMostTokens) {}

  MOEFUSE_INLINE int row(int step_in_stage, int part) const {
    return first + (step_in_stage * F::kTokenParts + part) * per_part;
  }
  MOEFUSE_INLINE uint32_t offset(int step_in_stage, int part) const {
    return row(step_in_stage, part) * SwizzledRows<kMostTokens>::kRowBytes;
  }

  int first;
  int per_part;
};

// Where packed weights lie in a stage, in bytes. Rows count through the panel, and are 64 bytes and
// not swizzled, so a warp reads eight of them as one run.
//
// A row's scales may be there too: in 32 bytes, where each lies at its own address modulo 32. So
// aligned vectors can bring them, wherever their row starts.
template <typename F>
class PackedRows {
 public:
  static constexpr uint32_t kScaleBytes = 2 * sizeof(uint4);

  MOEFUSE_INLINE explicit PackedRows(int steps_per_stage)
      : end_of_scales_(is_fp8(F::kRows) && steps_per_stage == 1 ? sizeof(Stage::weights)
                                                                : sizeof(Stage)) {}

  static MOEFUSE_INLINE uint32_t codes(uint32_t row) { return row * F::kStepBytes; }
  MOEFUSE_INLINE uint32_t scales(uint32_t row) const {
    return end_of_scales_ - (kPanelRows - row) * kScaleBytes;
  }

 private:
  uint32_t end_of_scales_;
};

// A position in the ring of stages. Each role keeps its own, and they all take the same steps.
class Cursor {
 public:
  MOEFUSE_INLINE int stage() const { return step_ % kStages; }
  MOEFUSE_INLINE uint32_t lap() const { return step_ / kStages; }

  // A vector of four token scales arrives with the first of its steps, and has a ring of its own.
  // Each vector lasts at least one step, so `kStages` of them are enough.
  MOEFUSE_INLINE int scale_vector() const { return scale_ / kScalesPerVector % kStages; }
  MOEFUSE_INLINE int scale_in_vector() const { return scale_ % kScalesPerVector; }

  MOEFUSE_INLINE void advance(int scales = 1) {
    ++step_;
    scale_ += scales;
  }
  MOEFUSE_INLINE void end_tile() { scale_ += -scale_ % kScalesPerVector; }

 private:
  uint32_t step_ = 0;
  uint32_t scale_ = 0;
};

struct Ring {
  Stage stages[kStages];
  alignas(16) float token_scales[kStages][kIsHopper ? kMostTokens : 1][kScalesPerVector];
  alignas(8) float weight_scales[kStages][kHalves];
  Barrier full[kStages];
  Barrier empty[kStages];

  MOEFUSE_INLINE void init_barriers(const LayerParams& params, int weight_arrivals) {
    for (Barrier& barrier : full) barrier.init(weight_arrivals + kGatherThreads);
    for (Barrier& barrier : empty)
      barrier.init(kMathWarps * kWarpArrivals * cluster_blocks(params));
  }

  MOEFUSE_INLINE void wait_until_empty(Cursor cursor) {
    empty[cursor.stage()].wait(cursor.lap() - 1);
  }
  MOEFUSE_INLINE void wait_until_full(Cursor cursor) { full[cursor.stage()].wait(cursor.lap()); }
};

// A math warp's side of the ring.
class StageReader {
 public:
  MOEFUSE_INLINE StageReader(const LayerParams& params, Ring& ring)
      : ring_(&ring), lane_(opaque(lane_index())), releases_(lane_ < cluster_blocks(params)) {}

  MOEFUSE_INLINE void wait_without_wgmma() const { ring_->wait_until_full(cursor_); }

  MOEFUSE_INLINE void wait() const {
    wait_without_wgmma();
    fence_async_proxy();  // The gathered tokens were ordinary writes, and wgmma reads them next.
  }

  MOEFUSE_INLINE const Stage& current() const { return ring_->stages[cursor_.stage()]; }

  // These are for FP8 tiles.
  MOEFUSE_INLINE float weight_scale(int half) const {
    return ring_->weight_scales[cursor_.stage()][half];
  }
  MOEFUSE_INLINE float token_scale(int token, int step_in_stage = 0) const {
    return ring_
        ->token_scales[cursor_.scale_vector()][token][cursor_.scale_in_vector() + step_in_stage];
  }

  // Tells each block that writes to this stage: lane r tells block r. The warp must have used all
  // that it loaded from the stage, since a box can overtake a load that is still under way.
  MOEFUSE_INLINE void release() const {
    if constexpr (!kIsHopper) return ring_->empty[cursor_.stage()].arrive_as_warp();
    __syncwarp();
    if (releases_) ring_->empty[cursor_.stage()].arrive_in_block(lane_);
  }

  MOEFUSE_INLINE void advance(int scales = 1) { cursor_.advance(scales); }
  MOEFUSE_INLINE void end_tile() { cursor_.end_tile(); }

 private:
  Ring* ring_;
  Cursor cursor_;
  uint32_t lane_;
  bool releases_;
};

}  // namespace moefuse::cuda
