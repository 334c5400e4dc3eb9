// Instructions of a whole warp: exchanges, and the tensor cores.
#include <algorithm>
#include <cstring>
#include <utility>

#include "cuda/emulator/instructions.h"
#include "math/formats.h"

namespace moefuse::emulator {
namespace {

constexpr int kRows = 16;
constexpr int kMostColumns = 256;
// Of each row, for one instruction.
constexpr int kDepthBytes = 32;

template <typename Source>
Behaviour shuffle(Source source_of) {
  return for_warp([=](const Lanes& lanes) {
    for (int lane = 0; lane < kLanes; ++lane) {
      const int source = source_of(lane, static_cast<int>(lanes[lane]->word(2)));
      lanes[lane]->set(0, lanes[source]->bits(1));
    }
  });
}

template <typename T, typename Fold>
Behaviour reduce(Fold fold) {
  return for_warp([=](const Lanes& lanes) {
    T result = static_cast<T>(lanes[0]->word(1));
    for (int lane = 1; lane < kLanes; ++lane) {
      result = fold(result, static_cast<T>(lanes[lane]->word(1)), lane);
    }
    for (const Arguments* lane : lanes) lane->set(0, result);
  });
}

// Each lane gets two adjacent entries of its quad's row.
template <typename Entry>
void deal_matrix(const Lanes& lanes, int index, Entry entry) {
  for (int lane = 0; lane < kLanes; ++lane) {
    lanes[lane]->set(index, entry(lane / 4, lane % 4 * 2) | entry(lane / 4, lane % 4 * 2 + 1)
                                                                << 16);
  }
}

Bits entry_of(const Lanes& lanes, int index, int row, int column) {
  return lanes[4 * row + column / 2]->word(index) >> 16 * (column % 2) & 0xFFFFU;
}

void load_matrices(const Lanes& lanes) {
  const bool transposes = lanes[0]->opcode().find(".trans") != std::string::npos;
  for (int matrix = 0; matrix < 4; ++matrix) {
    deal_matrix(lanes, matrix, [&](int row, int column) {
      if (transposes) std::swap(row, column);
      const std::uint32_t address = lanes[8 * matrix + row]->word(4);
      if (address % 16 != 0) fault("a misaligned row for ldmatrix");
      std::uint16_t entry = 0;
      std::memcpy(&entry, shared_bytes(address + 2 * column, 2), 2);
      return Bits{entry};
    });
  }
}

// It is the top of an F16.
float e5m2_to_float(Bits code) { return math::f16_to_float(code << 8 & 0xFFFFU); }

// A warp's 16 rows of a product. Sums of so few narrow products are all but exact in a double, so
// their order does not matter here, and it does not on a GPU.
struct Product {
  int columns = 0;
  int depth = 16;
  bool accumulates = true;
  std::array<std::array<double, kDepthBytes>, kRows> a;
  std::array<std::array<double, kMostColumns>, kDepthBytes> b;
  std::array<std::array<float*, kMostColumns>, kRows> d;

  void take_sums(const Lanes& lanes) {
    for (int lane = 0; lane < kLanes; ++lane) {
      for (int i = 0; i < columns / 2; ++i) {
        d[lane / 4 + i / 2 % 2 * 8][i / 4 * 8 + lane % 4 * 2 + i % 2] =
            static_cast<float*>(lanes[lane]->operand(i).place);
      }
    }
  }

  void take_a(const Lanes& lanes, int first) {
    for (int row = 0; row < kRows; ++row) {
      for (int k = 0; k < depth; ++k) {
        const int pair = k * 16 / depth;
        const Bits entry = entry_of(lanes, first + pair / 8 * 2 + row / 8, row % 8, pair % 8);
        a[row][k] =
            depth == kDepthBytes ? e5m2_to_float(entry >> 8 * (k % 2)) : math::bf16_to_float(entry);
      }
    }
  }

  // Calls `store(row, k, value)`.
  template <typename Store>
  void read_shared(Bits descriptor, int first_row, int rows, Store store) const {
    static const auto kFp8Values = [] {
      std::array<float, 256> values{};
      for (int code = 0; code < 256; ++code) values[code] = math::e4m3_to_float(code);
      return values;
    }();
    if (descriptor >> 62 != 1) fault("a descriptor without the 128-byte swizzle");
    const auto field = [&](int shift) { return (descriptor >> shift & 0x3FFFU) * 16; };
    const int per_piece = depth / 2;
    for (int row = 0; row < rows; ++row) {
      for (int piece = 0; piece < 2; ++piece) {
        const std::uint32_t address =
            field(0) + (first_row + row) / 8 * field(32) + row % 8 * 128 + 16 * piece;
        const auto* bytes = reinterpret_cast<const std::uint8_t*>(
            shared_bytes(self().block->rank << kRankShift | swizzle(address), 16));
        for (int k = 0; k < per_piece; ++k) {
          store(row, piece * per_piece + k,
                depth == kDepthBytes ? kFp8Values[bytes[k]]
                                     : math::bf16_to_float(bytes[2 * k] | bytes[2 * k + 1] << 8));
        }
      }
    }
  }

  void multiply() const {
    for (int row = 0; row < kRows; ++row) {
      std::array<double, kMostColumns> sums{};
      for (int k = 0; k < depth; ++k) {
        for (int n = 0; n < columns; ++n) sums[n] += a[row][k] * b[k][n];
      }
      for (int n = 0; n < columns; ++n) {
        *d[row][n] = static_cast<float>(sums[n] + (accumulates ? *d[row][n] : 0));
      }
    }
  }
};

void multiply_in_warp(const Lanes& lanes) {
  static Product product;
  product.columns = 8;
  product.take_sums(lanes);
  product.take_a(lanes, 4);
  for (int k = 0; k < product.depth; ++k) {
    for (int n = 0; n < product.columns; ++n) {
      product.b[k][n] = math::bf16_to_float(entry_of(lanes, 8 + k / 8, n, k % 8));
    }
  }
  product.multiply();
}

// Shared memory is read as late as it may be, which shows a stage that is released too soon.
void start_wgmma(const Lanes& lanes) {
  const Arguments& first = *lanes[0];
  const std::shared_ptr<Product> product = std::make_unique_for_overwrite<Product>();
  product->columns = std::stoi(first.opcode().substr(first.opcode().find("m64n") + 4));
  product->depth = first.opcode().ends_with("bf16") ? 16 : 32;
  product->take_sums(lanes);
  const int a_index = product->columns / 2;
  const bool a_in_registers = first.operand(a_index).bytes == 4;
  if (a_in_registers) product->take_a(lanes, a_index);
  const int b_index = a_index + (a_in_registers ? 4 : 1);
  product->accumulates = first.bits(b_index + 1) != 0;
  self().warp().uncommitted.emplace_back([=, a = first.bits(a_index), b = first.bits(b_index)] {
    if (!a_in_registers) {
      product->read_shared(a, self().warp_number() % 4 * kRows, kRows,
                           [&](int row, int k, float value) { product->a[row][k] = value; });
    }
    product->read_shared(b, 0, product->columns,
                         [&](int n, int k, float value) { product->b[k][n] = value; });
    product->multiply();
  });
}

void wait_for_wgmma(const Lanes& lanes) {
  for (auto& groups = self().warp().committed; groups.size() > lanes[0]->bits(0);) {
    for (const Action& product : groups.front()) product();
    groups.pop_front();
  }
}

}  // namespace

std::vector<Definition> warp_instructions() {
  return {
      {"bar.warp.sync|wgmma.fence.*|setmaxnreg.*", for_warp([](const Lanes&) {})},
      {"elect.sync", for_warp([](const Lanes& lanes) {
         for (const Arguments* lane : lanes) lane->set(1, lane == lanes[0]);
       })},
      {"shfl.sync.idx.b32", shuffle([](int, int source) { return source % kLanes; })},
      {"shfl.sync.bfly.b32", shuffle([](int lane, int mask) { return lane ^ mask; })},
      {"shfl.sync.up.b32", shuffle([](int lane, int by) { return lane < by ? lane : lane - by; })},
      {"vote.sync.ballot.b32", reduce<unsigned>([](unsigned votes, unsigned vote, int lane) {
         return votes | vote << lane;
       })},
      {"redux.sync.add.s32", reduce<int>([](int a, int b, int) { return a + b; })},
      {"redux.sync.min.s32", reduce<int>([](int a, int b, int) { return std::min(a, b); })},
      {"redux.sync.max.u32",
       reduce<unsigned>([](unsigned a, unsigned b, int) { return std::max(a, b); })},
      {"movmatrix.sync.aligned.m8n8.trans.b16", for_warp([](const Lanes& lanes) {
         deal_matrix(lanes, 0, [&](int i, int j) { return entry_of(lanes, 1, j, i); });
       })},
      {"ldmatrix.sync.aligned.m8n8.x4(.trans)?.shared.b16", for_warp(load_matrices)},
      {"mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32", for_warp(multiply_in_warp)},
      {"wgmma.mma_async.*", for_warp(start_wgmma)},
      {"wgmma.commit_group.*", for_warp([](const Lanes&) {
         self().warp().committed.push_back(std::exchange(self().warp().uncommitted, {}));
       })},
      {"wgmma.wait_group.*", for_warp(wait_for_wgmma)},
  };
}

}  // namespace moefuse::emulator
