// Stores activations, a group of 128 at a time, in the form that their weights need.
//
// A thread of the main loop takes 16 adjacent bytes of a packed weight row, which is not how the
// tensor cores deal out the depth. So the tokens' columns are stored in the order of the weights:
//
//   place in the row   0  1   2  3   4  5   6  7   8  9  10 11 ...   read by lanes 0 1 2 3 0 1 ...
//   kBf16ForBytes      0  1  16 17  32 33  48 49   2  3  18 19 ...
//   kBf16ForNibbles    0  4  32 36  64 68  96 100  1  5  33 37 ...
//   kFp8ForNibbles     0  1   2  3  32 33  34 35  64 65  66 67 ...   by lanes 0 0 1 1 2 2 ...
#pragma once

#include "cuda/kernels/formats/numbers.cuh"
#include "cuda/kernels/params/workspace.h"
#include "cuda/kernels/ptx/warp.cuh"
#include "math/quantize.h"

namespace moefuse::cuda {

constexpr int kLanesPerGroup = 8;
constexpr int kValuesPerLane = kGroupValues / kLanesPerGroup;

// Where one group goes.
struct GroupPlace {
  uint4* vectors;
  float* scale;
};

MOEFUSE_INLINE GroupPlace place_of(const Rows& rows, RowForm form, int width, int row, int group) {
  const int64_t offset =
      static_cast<int64_t>(row) * row_bytes(form, width) + group * group_bytes(form);
  return {reinterpret_cast<uint4*>(rows.values + offset),
          rows.scales + row * scale_pitch(width) + group};
}

// The first of the 16 columns that a lane brings to `store_group`.
MOEFUSE_INLINE int first_column_in_group(RowForm form, int lane = lane_index()) {
  const int part = lane % kLanesPerGroup;
  return kValuesPerLane * (is_for_nibbles(form) ? part % 4 * 2 + part / 4 : part);
}

// `words` are the lane's 16 columns, already in FP8.
template <RowForm kForm>
MOEFUSE_INLINE void store_fp8_words(uint32_t (&words)[4], float scale, GroupPlace place,
                                    bool exists) {
  // Of each vector, wgmma gives word q to a quad's lane q.
  if constexpr (is_for_nibbles(kForm)) transpose_in_quad(words);
  if (!exists) return;
  place.vectors[lane_index() % kLanesPerGroup] = {words[0], words[1], words[2], words[3]};
  // All eight lanes store the same value. ptxas spills a register to work out which lane is first.
  *place.scale = scale;
}

template <RowForm kForm, typename Values>
MOEFUSE_INLINE void store_fp8_group(const Values& values, GroupPlace place, bool exists) {
  float largest = 0.0F;
#pragma unroll
  for (int i = 0; i < kValuesPerLane; ++i) largest = fmaxf(largest, fabsf(values[i]));
  const math::GroupScale scale = math::group_scale(max_across<kLanesPerGroup>(largest));

  const auto word = [&](int i) {
    return narrow_to_fp8(values[i] * scale.to_fp8, values[i + 1] * scale.to_fp8,
                         values[i + 2] * scale.to_fp8, values[i + 3] * scale.to_fp8);
  };
  uint32_t words[4] = {word(0), word(4), word(8), word(12)};
  store_fp8_words<kForm>(words, scale.from_fp8, place, exists);
}

// For a quad that holds a group as the tensor cores leave it: a pair of each octet in each lane.
MOEFUSE_INLINE void store_quad_in_fp8(const float (&values)[kGroupValues / 4], float to_fp8,
                                      GroupPlace place, bool exists) {
#pragma unroll
  for (int part = 0; part < 2; ++part) {
    // Lane i gets word i of each lane, and with those two whole octets.
    uint32_t words[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float* first = values + 16 * part + 4 * i;
      const float* second = first + 2;
      words[i] = narrow_to_fp8(first[0] * to_fp8, first[1] * to_fp8, second[0] * to_fp8,
                               second[1] * to_fp8);
    }
    transpose_in_quad(words);
    const uint4 octets = {
        __byte_perm(words[0], words[1], 0x5410), __byte_perm(words[2], words[3], 0x5410),
        __byte_perm(words[0], words[1], 0x7632), __byte_perm(words[2], words[3], 0x7632)};
    if (!exists) continue;
    place.vectors[4 * part + lane_in_quad()] = octets;
  }
}

// Calls `store(eighth, vector, pairs)` for the lanes' first and second eight columns. With packed
// weights, pair q is from the quad's lane q.
template <RowForm kForm, typename Values, typename Store>
MOEFUSE_INLINE void order_bf16_group(const Values& values, Store store) {
  const int part = lane_index() % kLanesPerGroup;
#pragma unroll
  for (int eighth = 0; eighth < 2; ++eighth) {
    uint32_t pairs[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      // A mask takes nibbles i and i + 4 out of a word together.
      constexpr bool kSpread = kForm == RowForm::kBf16ForNibbles;
      const int first = 8 * eighth + (kSpread ? i : 2 * i);
      pairs[i] = narrow_pair(values[first], values[first + (kSpread ? 4 : 1)], DType::kBF16);
    }
    int vector = 2 * part + eighth;
    if constexpr (kForm != RowForm::kBf16) {
      // Of each vector, wgmma gives pair q to a quad's lane q.
      transpose_in_quad(pairs);
      vector = part / 4 * 8 + 4 * eighth + part % 4;
    }
    store(eighth, vector, pairs);
  }
}

// Eight adjacent lanes store one group. The whole warp must call it, so a group that does not exist
// passes `exists = false`.
template <RowForm kForm, typename Values>
MOEFUSE_INLINE void store_group(const Values& values, GroupPlace place, bool exists) {
  if constexpr (is_fp8(kForm)) {
    store_fp8_group<kForm>(values, place, exists);
  } else {
    order_bf16_group<kForm>(values, [&](int, int vector, const uint32_t(&pairs)[4]) {
      if (exists) place.vectors[vector] = {pairs[0], pairs[1], pairs[2], pairs[3]};
    });
  }
}

// The same for a part of a group of packed weights' rows. `has(column)` is asked of each eighth.
template <RowForm kForm, typename Values, typename Has>
MOEFUSE_INLINE void store_part_of_group(const Values& values, GroupPlace place, Has has) {
  const int first_lane = opaque(lane_index() / 4 * 4);
  order_bf16_group<kForm>(values, [&](int eighth, int vector, const uint32_t(&pairs)[4]) {
#pragma unroll
    for (int q = 0; q < 4; ++q) {
      if (has(first_column_in_group(kForm, first_lane + q) + 8 * eighth))
        reinterpret_cast<uint32_t*>(place.vectors + vector)[q] = pairs[q];
    }
  });
}

}  // namespace moefuse::cuda
