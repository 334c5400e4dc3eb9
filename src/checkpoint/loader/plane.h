// Copies one kind of value, such as codes or scales, from each of a bank's matrices into one
// tensor. Repacking and padding happen on the way, a matrix at a time.
#pragma once

#include <cstdint>
#include <cstring>
#include <optional>
#include <vector>

#include "checkpoint/files/safetensors.h"

namespace moefuse::checkpoint {

struct Plane;

// Turns the stored bytes, which need not be aligned, into the plane's packed rows.
using Repack = void (*)(const Plane& plane, const std::uint8_t* from, std::uint8_t* to);

// One matrix's values, with the dtype and sizes that they have once they are loaded.
struct Plane {
  StoredTensor stored;
  DType dtype = DType::kF32;
  std::int64_t rows = 0;
  std::int64_t columns = 0;
  // Null where the file has them so already.
  Repack repack = nullptr;

  std::int64_t row_bytes() const { return columns * size_of(dtype); }
};

// The room that each plane gets.
struct Slot {
  std::int64_t rows = 0;
  std::int64_t columns = 0;
  // The second half of a plane's rows starts in the middle of the slot.
  bool has_halves = false;
  // Each byte that the plane leaves over.
  std::uint8_t filler = 0;
};

// Gives [count, rows, columns], or without a device the shape alone. The planes are alike.
Tensor load_planes(const std::vector<Plane>& planes, std::int64_t count, const Slot& slot,
                   std::optional<Device> device);

// The planes as one stored tensor, if the CPU could use them where they lie in their file.
std::optional<StoredTensor> as_one_tensor(const std::vector<Plane>& planes);

inline std::uint32_t word_at(const std::uint8_t* words, std::int64_t index) {
  std::uint32_t word = 0;
  std::memcpy(&word, words + index * sizeof word, sizeof word);
  return word;
}

// For a plane that is stored [columns, rows], in pieces of the stored dtype's size.
void transpose(const Plane& plane, const std::uint8_t* from, std::uint8_t* to);

}  // namespace moefuse::checkpoint
