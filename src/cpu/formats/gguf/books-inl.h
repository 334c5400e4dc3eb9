// Turns the indices and signs of an i-quant's block into codes. A lane's word holds two indices of
// 16 bits, or the signs of a run, with a bit set for each negative weight.
//
// Highway includes this file once for each instruction set, which the guard allows.
#if defined(MOEFUSE_CPU_BOOKS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef MOEFUSE_CPU_BOOKS_INL_H
#undef MOEFUSE_CPU_BOOKS_INL_H
#else
#define MOEFUSE_CPU_BOOKS_INL_H
#endif

#include <hwy/highway.h>

#include <array>
#include <bit>
#include <cstdint>
#include <cstring>
#include <numeric>

#include "core/code_books.h"
#include "cpu/formats/gguf/run-inl.h"

HWY_BEFORE_NAMESPACE();
namespace moefuse::cpu::HWY_NAMESPACE {

template <const auto& kBook>
class BookReader {
 public:
  static constexpr int kWeights = kBook.kWeights;
  static constexpr int kWordsInRun = 16 / kWeights;
  // Weights are counted in the largest unit that divides all levels.
  static constexpr int kUnit = [] {
    int unit = 0;
    for (const int level : kBook.levels) unit = std::gcd(unit, level);
    return unit;
  }();
  static constexpr int kLargest = kBook.levels.back() / kUnit;
  static constexpr int kZero = std::bit_ceil<unsigned>(kLargest);

  using Indices = std::array<WordVector, 8 * kWordsInRun>;

  // Calls `use(n, codes)` for each run. `signs_of(n)` gives its signs.
  HWY_INLINE static void read(const Indices& indices, const auto& signs_of, const auto& use) {
#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX3_DL
    for (int n = 0; n < 8; ++n) {
      const Quad entries = find_entries(&indices[n * kWordsInRun]);
      const WordVector signs = signs_of(n);
      use(n, [&](int i) MOEFUSE_LAMBDA { return codes_of(entries, signs, i); });
    }
#else
    // A vector cannot be loaded until the stores of all its lanes have retired.
    constexpr int kLead = 2;
    std::array<Quad, 8> digits;
    for (int n = 0; n < kLead; ++n) gather(&indices[n * kWordsInRun], digits[n]);
    for (int n = 0; n < 8; ++n) {
      if (n + kLead < 8) gather(&indices[(n + kLead) * kWordsInRun], digits[n + kLead]);
      const WordVector signs = signs_of(n);
      use(n, [&](int i) MOEFUSE_LAMBDA { return codes_of(digits[n], signs, i); });
    }
#endif
  }

 private:
  static constexpr int kEntries = kBook.entries.size();

  static constexpr std::uint32_t digit(int entry, int weight) {
    return kBook.entries[entry] >> 4 * weight & 15;
  }

  // For a digit in the low bits, and a sign in bit 3. Bits that a digit never has are ignored.
  alignas(16) static constexpr ByteTable kCodes = [] {
    std::array<std::int8_t, 16> weights{};
    for (std::size_t i = 0; i < 8; ++i) {
      const std::size_t level = i % std::bit_ceil(kBook.levels.size());
      if (level < kBook.levels.size()) weights[i] = kBook.levels[level] / kUnit;
      weights[8 + i] = -weights[i];
    }
    return centred(weights, kZero);
  }();

#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX3_DL

  // With VBMI a permutation finds 64 bytes among 128, which is several times as fast as a gather.
  // So an entry is packed into 16 bits, and its two bytes lie in two tables.
  static constexpr int kDigitBits = 16 / kWeights;
  alignas(64) static constexpr auto kPlanes = [] {
    std::array<std::array<std::uint8_t, kEntries>, 2> planes{};
    for (int entry = 0; entry < kEntries; ++entry) {
      for (int i = 0; i < kWeights; ++i) {
        planes[i * kDigitBits / 8][entry] |= digit(entry, i) << i * kDigitBits % 8;
      }
    }
    return planes;
  }();

  // `bits` has bit 7 of each index, and then those above it.
  template <int kSize>
  HWY_INLINE static __m512i find(const std::uint8_t* table, __m512i low, const __mmask64* bits) {
    if constexpr (kSize == 128) {
      return _mm512_permutex2var_epi8(_mm512_load_si512(table), low, _mm512_load_si512(table + 64));
    } else {
      return _mm512_mask_blend_epi8(bits[std::countr_zero(kSize / 256U)],
                                    find<kSize / 2>(table, low, bits),
                                    find<kSize / 2>(table + kSize / 2, low, bits));
    }
  }

  // Byte j of each lane gets the 8 bits from `first + j * step` on. Those outside it are leftovers.
  HWY_INLINE static __m512i bits_from(__m512i words, int first, int step) {
    std::uint64_t places = 0;
    for (int j = 0; j < 8; ++j) places |= ((first + j % 4 * step + j / 4 * 32) & 63ULL) << 8 * j;
    return _mm512_multishift_epi64_epi8(_mm512_set1_epi64(places), words);
  }

  HWY_INLINE static Quad find_entries(const WordVector* indices) {
    Quad entries;
#pragma GCC unroll 2
    for (int i = 0; i < kWordsInRun; i += 2) {
      const __m512i a = indices[i].raw;
      const __m512i b = indices[i + 1].raw;
      const __m512i byte = _mm512_set1_epi16(0xFF);
      const __m512i low =
          kEntries == 256 ? _mm512_packus_epi16(a, b) : _mm512_packus_epi16(a & byte, b & byte);
      const __m512i high = _mm512_packus_epi16(_mm512_srli_epi16(a, 8), _mm512_srli_epi16(b, 8));
      const std::array<__mmask64, 3> bits = {_mm512_movepi8_mask(low),
                                             _mm512_test_epi8_mask(high, _mm512_set1_epi8(1)),
                                             _mm512_test_epi8_mask(high, _mm512_set1_epi8(2))};
      const __m512i first = find<kEntries>(kPlanes[0].data(), low, bits.data());
      const __m512i second = find<kEntries>(kPlanes[1].data(), low, bits.data());
      entries[i] = {_mm512_unpacklo_epi8(first, second)};
      entries[i + 1] = {_mm512_unpackhi_epi8(first, second)};
    }
    return entries;
  }

  HWY_INLINE static WordVector codes_of(const Quad& entries, WordVector signs, int word) {
    constexpr int kSelect = 0xCA;
    const int bit = 4 * word * kDigitBits;
    const __m512i signed_digits =
        _mm512_ternarylogic_epi32(_mm512_set1_epi8(8), bits_from(signs.raw, 4 * word - 3, 1),
                                  bits_from(entries[bit / 32].raw, bit % 32, kDigitBits), kSelect);
    const __m512i codes = hn::LoadDup128(hn::Full512<std::uint8_t>(), kCodes.data()).raw;
    return {_mm512_permutexvar_epi8(signed_digits, codes)};
  }

#else

  // A word of digits has 8 weights: the first four in its bytes' low nibbles, and the rest in the
  // high ones. Entries of four weights have a table for either place.
  static constexpr auto kWords = [] {
    std::array<std::array<std::uint32_t, kEntries>, 8 / kWeights> words{};
    for (int entry = 0; entry < kEntries; ++entry) {
      for (int i = 0; i < 8; ++i) {
        words[i / kWeights][entry] |= digit(entry, i % kWeights) << (i % 4 * 8 + i / 4 * 4);
      }
    }
    return words;
  }();

  // One lane at a time, which is faster than x86's gather on most CPUs.
  HWY_INLINE static void gather(const WordVector* indices, Quad& digits) {
    const auto* from = reinterpret_cast<const std::uint8_t*>(indices);
    auto* to = reinterpret_cast<std::uint8_t*>(digits.data());
    // The empty statements stop the compiler from moving lanes between registers, which is slower.
    asm volatile("" : "+r"(from) : : "memory");
    const auto put = [&](int vector, int lane, std::uint32_t word) MOEFUSE_LAMBDA {
      asm("" : "+r"(word));
      std::memcpy(to + 4 * (vector * kLanes + lane), &word, sizeof(word));
    };
#pragma GCC unroll 64
    for (int at = 0; at < kWordsInRun * kLanes; ++at) {
      std::uint32_t pair = load_word(from + 4 * at);
      asm("" : "+r"(pair));
      const std::uint32_t first = kWords.front()[pair & 0xFFFF];
      const std::uint32_t second = kWords.back()[pair >> 16];
      if constexpr (kWeights == 4) {
        put(at / kLanes, at % kLanes, first | second);
      } else {
        put(at / kLanes * 2, at % kLanes, first);
        put(at / kLanes * 2 + 1, at % kLanes, second);
      }
    }
  }

  HWY_INLINE static WordVector codes_of(const Quad& digits, WordVector signs, int word) {
    const WordVector signed_digits =
        hn::Or(digits[word / 2], byte_fields<0x88>(spread_bits(signs, word / 2), 0));
    return look_up(kCodes, byte_fields<15>(signed_digits, word % 2 * 4));
  }

#endif
};

}  // namespace moefuse::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
