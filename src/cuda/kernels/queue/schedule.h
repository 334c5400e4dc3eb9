// The order in which the layer kernel hands out tiles. Plain arithmetic, tested on the host.
//
// An expert's slots are cut into token tiles, which are numbered through all the experts of a
// bank. Each token tile meets every panel of gate/up rows, and then every panel of down rows.
// A down tile comes after all the gate/up tiles that it reads, so a block only ever waits for
// work that a running block has already claimed.
#pragma once

#include "cuda/kernels/params/workspace.h"

namespace moefuse::cuda {

// Token tiles of one expert that run side by side, so that their weights leave memory once.
constexpr int kBandTiles = 8;

// With peers, the tiles that fetch their tokens come before this queue.
enum class Phase : uint8_t { kGateUp, kDown, kEnd, kFetch };

struct QueueShape {
  int routed_tiles;
  int shared_tiles;
  int routed_gate_up_panels;
  int shared_gate_up_panels;
  int down_panels;
  // Blocks of the kernel, or pairs of them.
  int workers;
};

struct QueueItem {
  Phase phase;
  int bank;
  // Among the items of this phase and bank.
  int index;
};

constexpr int gate_up_items(const QueueShape& shape) {
  return shape.routed_tiles * shape.routed_gate_up_panels +
         shape.shared_tiles * shape.shared_gate_up_panels;
}

// How many token tiles the gate/up items run ahead of the down items: a band, which the order
// needs, and two rounds of the workers, so that a down tile seldom finds its input unfinished.
constexpr int lead_tiles(const QueueShape& shape) {
  return smaller(shape.routed_tiles,
                 kBandTiles + ceil_div(2 * shape.workers, shape.routed_gate_up_panels));
}

// The queue is: shared gate/up, the routed lead, shared down, routed gate/up and down by turns,
// and the remaining down. Taking turns keeps the intermediate in L2 and spreads the writes.
constexpr QueueItem item_at(const QueueShape& shape, int position) {
  const int shared_gate_up = shape.shared_tiles * shape.shared_gate_up_panels;
  if (position < shared_gate_up) return {Phase::kGateUp, kSharedBank, position};
  position -= shared_gate_up;

  const int lead = lead_tiles(shape) * shape.routed_gate_up_panels;
  if (position < lead) return {Phase::kGateUp, kRoutedBank, position};
  position -= lead;

  const int shared_down = shape.shared_tiles * shape.down_panels;
  if (position < shared_down) return {Phase::kDown, kSharedBank, position};
  position -= shared_down;

  const int period = shape.routed_gate_up_panels + shape.down_panels;
  const int turns = shape.routed_tiles - lead_tiles(shape);
  const int turn = position / period;
  if (turn < turns && position % period < shape.routed_gate_up_panels) {
    return {Phase::kGateUp, kRoutedBank, lead + position - turn * shape.down_panels};
  }
  const int index = position - smaller(turn + 1, turns) * shape.routed_gate_up_panels;
  return {index < shape.routed_tiles * shape.down_panels ? Phase::kDown : Phase::kEnd, kRoutedBank,
          index};
}

struct TilePlace {
  // Within the expert.
  int token_tile;
  int panel;
};

// Item `index` of an expert with `tiles` token tiles: band by band, with the token tile fastest.
constexpr TilePlace place_in_expert(int index, int tiles, int panels) {
  const int first_tile = index / (kBandTiles * panels) * kBandTiles;
  const int band_tiles = smaller(kBandTiles, tiles - first_tile);
  const int in_band = index - first_tile * panels;
  return {first_tile + in_band % band_tiles, in_band / band_tiles};
}

struct PairShare {
  TilePlace place;
  bool shares_weights;
};

// For a pair of blocks, an item is a token tile and two panels. Two neighbouring items
// trade halves, so that each has two token tiles and one panel, which is then read once for both.
// The panel may lie past the matrix's end.
constexpr PairShare share_of_pair(TilePlace item, int tiles, int rank) {
  static_assert(kBandTiles % 2 == 0, "neighbours lie in one band");
  if ((item.token_tile | 1) >= tiles) return {{item.token_tile, 2 * item.panel + rank}, false};
  return {{(item.token_tile & ~1) + rank, 2 * item.panel + item.token_tile % 2}, true};
}

}  // namespace moefuse::cuda
