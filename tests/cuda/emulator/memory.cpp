// Barriers, counters and asynchronous copies. Memory is sequentially consistent, so a missing wait
// shows here and a missing fence does not.
//
// A copy reads its source and spoils its destination as early as it may, and lands late.
#include <algorithm>
#include <cstring>
#include <utility>

#include "cuda/emulator/instructions.h"

namespace moefuse::emulator {
namespace {

constexpr std::uint32_t kOffsetMask = (1U << kRankShift) - 1;

MemoryBarrier& barrier_at(std::uint32_t address) {
  const auto found = block_of(address).barriers.find(address & kOffsetMask);
  if (found == block_of(address).barriers.end()) fault("a barrier that was never initialised");
  return found->second;
}

void update(MemoryBarrier& barrier, int arrivals, int bytes) {
  barrier.pending -= arrivals;
  barrier.bytes += bytes;
  if (barrier.pending < 0) fault("more arrivals than a barrier's phase takes");
  if (barrier.pending > 0 || barrier.bytes != 0) return;
  barrier.pending = barrier.expected;
  ++barrier.phase;
}

std::uint32_t in_block(std::uint32_t address, std::uint32_t rank) {
  return rank << kRankShift | (address & kOffsetMask);
}

// Returns what makes it land.
Action start_copy(std::uint32_t address, std::vector<char> bytes) {
  char* const destination = shared_bytes(address, bytes.size());
  std::memset(destination, 0xFF, bytes.size());
  return [destination, bytes = std::move(bytes)] { std::ranges::copy(bytes, destination); };
}

void copy_onto_barrier(std::uint32_t address, std::vector<char> bytes, std::uint32_t barrier) {
  const int count = static_cast<int>(bytes.size());
  later([count, land = start_copy(address, std::move(bytes)), &full = barrier_at(barrier)] {
    land();
    update(full, 0, -count);
  });
}

void copy_vector(Arguments& a) {
  const std::uint32_t count = a.word(2);
  if ((a.bits(0) | a.bits(1)) % count != 0) fault("a misaligned cp.async");
  // What a shorter source lacks is zeros.
  std::vector<char> bytes(count);
  std::copy_n(a.pointer<char>(1), a.count() > 3 ? a.word(3) : count, bytes.begin());
  self().copies.push_back(start_copy(a.word(0), std::move(bytes)));
}

void arrive_after_copies(Arguments& a) {
  self().group_ends.clear();
  if (a.opcode().find("noinc") == std::string::npos) ++barrier_at(a.word(0)).pending;
  self().copies_due = later(
      [copies = std::exchange(self().copies, {}), &barrier = barrier_at(a.word(0))] {
        for (const Action& land : copies) land();
        update(barrier, 1, 0);
      },
      self().copies_due);
}

// Copies land as late as they may, so that reading one too soon shows.
void wait_for_groups(Arguments& a) {
  std::vector<std::size_t>& ends = self().group_ends;
  for (; ends.size() > a.word(0); ends.erase(ends.begin())) {
    const std::size_t count = ends.front();
    std::vector<Action>& copies = self().copies;
    for (const Action& land : std::span(copies).first(count)) land();
    copies.erase(copies.begin(), copies.begin() + static_cast<std::ptrdiff_t>(count));
    for (std::size_t& end : ends) end -= count;
  }
}

void load_box(Arguments& a) {
  const TensorMap& map = *a.pointer<TensorMap>(1);
  const auto [width, height, depth] = map.box;
  const Bits first = a.word(2);
  if (a.word(0) % (map.swizzled ? 1024 : 128) != 0 || first % 16 != 0) fault("a misaligned box");
  std::vector<char> bytes(width * height);
  for (Bits row = a.word(3); row < std::min<Bits>(a.word(3) + height, map.sizes[1]); ++row) {
    for (Bits byte = first; byte < std::min<Bits>(first + width, map.sizes[0]); byte += 16) {
      if (a.word(4) >= map.sizes[2]) break;
      const std::uint32_t offset = (row - a.word(3)) * width + byte - first;
      std::memcpy(&bytes[map.swizzled ? swizzle(offset) : offset],
                  map.base + a.word(4) * map.strides[1] + row * map.strides[0] + byte,
                  std::min<Bits>(16, map.sizes[0] - byte));
    }
  }
  const bool multicasts = a.opcode().find("multicast") != std::string::npos;
  const std::uint32_t ranks = multicasts ? a.word(6) : 1U << self().block->rank;
  for (std::uint32_t rank = 0; ranks >> rank != 0; ++rank) {
    if ((ranks >> rank & 1U) == 0) continue;
    copy_onto_barrier(in_block(a.word(0), rank), bytes, in_block(a.word(5), rank));
  }
}

void try_wait(Arguments& a) {
  const MemoryBarrier& barrier = barrier_at(a.word(1));
  while (barrier.phase % 2 == a.word(2)) sleep_until_changed(barrier.phase);
  a.set(0, 1);
}

void vote_in_block(Arguments& a) {
  Block& block = *self().block;
  const std::uint32_t id = a.word(1);
  block.has_veto.at(id) |= a.bits(3) == 0;
  meet(block.named_barriers[id], static_cast<int>(a.word(2)),
       [&] { block.had_veto[id] = std::exchange(block.has_veto[id], false); });
  a.set(0, !block.had_veto[id]);
}

void sync_block(Arguments& a) {
  Block& block = *self().block;
  meet(block.named_barriers.at(a.word(0)),
       a.count() > 1 ? static_cast<int>(a.word(1)) : block.threads);
}

}  // namespace

std::vector<Definition> memory_instructions() {
  return {
      {"(fence|griddepcontrol|prefetch|createpolicy|cp.async.bulk.prefetch).*|"
       "barrier.cluster.arrive.aligned",
       [](Arguments&) {}},
      {"bar.sync", sync_block},
      {"bar.red.and.pred", vote_in_block},
      {"barrier.cluster.wait.aligned",
       [](Arguments&) {
         const std::vector<Block*>& cluster = self().block->cluster;
         meet(cluster[0]->cluster_meeting, cluster[0]->threads * static_cast<int>(cluster.size()));
       }},
      {"mapa.shared::cluster.u32", [](Arguments& a) { a.set(0, in_block(a.word(1), a.word(2))); }},
      {"mbarrier.init.*",
       [](Arguments& a) {
         const int count = static_cast<int>(a.word(1));
         self().block->barriers[a.word(0) & kOffsetMask] = {count, count};
       }},
      {"mbarrier.arrive.shared.*", [](Arguments& a) { update(barrier_at(a.word(1)), 1, 0); }},
      {"mbarrier.arrive.expect_tx.*",
       [](Arguments& a) { update(barrier_at(a.word(1)), 1, static_cast<int>(a.word(2))); }},
      {"mbarrier.(try|test)_wait.parity.*", try_wait},
      {"cp.async.c[ag].*", copy_vector},
      {"cp.async.mbarrier.arrive.*", arrive_after_copies},
      {"cp.async.commit_group",
       [](Arguments&) { self().group_ends.push_back(self().copies.size()); }},
      {"cp.async.wait_group", wait_for_groups},
      {"cp.async.wait_all",
       [](Arguments&) {
         self().group_ends.clear();
         for (const Action& land : std::exchange(self().copies, {})) land();
       }},
      {"cp.async.bulk.tensor.3d.*", load_box},
      {"st.async.*.[uf]32",
       [](Arguments& a) {
         std::vector<char> bytes;
         for (int i = 1; i + 1 < a.count(); ++i) {
           const auto word = std::bit_cast<std::array<char, 4>>(a.word(i));
           bytes.insert(bytes.end(), word.begin(), word.end());
         }
         copy_onto_barrier(a.word(0), std::move(bytes), a.word(a.count() - 1));
       }},
      {"ld.global.u8", [](Arguments& a) { a.set(0, *a.pointer<std::uint8_t>(1)); }},
      {"ld.global.u16", [](Arguments& a) { a.set(0, *a.pointer<std::uint16_t>(1)); }},
      {"ld.global.u32", [](Arguments& a) { a.set(0, *a.pointer<std::uint32_t>(1)); }},
      {"red.release.*.add.u32", [](Arguments& a) { *a.pointer<std::uint32_t>(0) += a.word(1); }},
      {"st.release.*.u32", [](Arguments& a) { *a.pointer<std::uint32_t>(0) = a.word(1); }},
      {"atom.acq_rel.*.add.u32",
       [](Arguments& a) { a.set(0, (*a.pointer<std::uint32_t>(1) += a.word(2)) - a.word(2)); }},
      {"ld.acquire.*.u32",
       [](Arguments& a) {
         yield();
         a.set(0, *a.pointer<std::uint32_t>(1));
       }},
      {"discard.global.L2",
       [](Arguments& a) {
         if (a.bits(0) % a.bits(1) != 0) fault("a misaligned discard");
         std::memset(a.pointer<char>(0), 0xFF, a.bits(1));
       }},
  };
}

}  // namespace moefuse::emulator
