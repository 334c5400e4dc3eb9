#include "checkpoint/loader/plane.h"

#include <algorithm>

#include "checkpoint/loader/stack.h"
#include "checkpoint/loader/weight_memory.h"

namespace moefuse::checkpoint {
namespace {

// In tiles, so that both sides stay in the cache.
template <std::int64_t kBytes>
void transpose_pieces(const Plane& plane, const std::uint8_t* from, std::uint8_t* to) {
  constexpr std::int64_t kTile = 32;
  const std::int64_t rows = plane.rows;
  const std::int64_t columns = plane.row_bytes() / kBytes;
  for (std::int64_t top = 0; top < rows; top += kTile) {
    for (std::int64_t left = 0; left < columns; left += kTile) {
      for (std::int64_t row = top; row < std::min(top + kTile, rows); ++row) {
        for (std::int64_t column = left; column < std::min(left + kTile, columns); ++column) {
          std::memcpy(to + (row * columns + column) * kBytes, from + (column * rows + row) * kBytes,
                      kBytes);
        }
      }
    }
  }
}

bool fills(const Plane& plane, const Slot& slot) {
  return plane.rows == slot.rows && plane.columns == slot.columns;
}

// Writes the whole slot.
void write_slot(const Plane& plane, const Slot& slot, std::uint8_t* to) {
  std::shared_ptr<void> mapping = plane.stored.map();
  const auto* from = static_cast<const std::uint8_t*>(mapping.get());
  if (plane.repack != nullptr && fills(plane, slot)) {
    plane.repack(plane, from, to);
    return;
  }
  std::vector<std::uint8_t> repacked;
  if (plane.repack != nullptr) {
    repacked.resize(plane.rows * plane.row_bytes());
    plane.repack(plane, from, repacked.data());
    from = repacked.data();
    mapping.reset();
  }
  const std::int64_t pitch = slot.columns * size_of(plane.dtype);
  std::memset(to, slot.filler, slot.rows * pitch);
  const std::int64_t half = slot.has_halves ? plane.rows / 2 : plane.rows;
  for (std::int64_t row = 0; row < plane.rows; ++row) {
    const std::int64_t place = row < half ? row : row - half + slot.rows / 2;
    std::memcpy(to + place * pitch, from + row * plane.row_bytes(), plane.row_bytes());
  }
}

}  // namespace

void transpose(const Plane& plane, const std::uint8_t* from, std::uint8_t* to) {
  const std::int64_t bytes = plane.stored.element_bytes();
  (bytes == 1   ? transpose_pieces<1>
   : bytes == 2 ? transpose_pieces<2>
                : transpose_pieces<4>)(plane, from, to);
}

Tensor load_planes(const std::vector<Plane>& planes, std::int64_t count, const Slot& slot,
                   std::optional<Device> device) {
  const DType dtype = planes.front().dtype;
  const Dims shape = {count, std::ssize(planes) / count * slot.rows, slot.columns};
  if (!device) return Tensor::view(nullptr, dtype, shape);

  Tensor tensor = allocate_weights(dtype, shape, *device);
  const std::int64_t bytes = slot.rows * slot.columns * size_of(dtype);
  std::vector<std::uint8_t> staging;
  std::int64_t offset = 0;
  for (const Plane& plane : planes) {
    if (plane.repack == nullptr && fills(plane, slot)) {
      copy_bytes(plane.stored.map().get(), bytes, tensor, offset);
    } else if (*device == Device::cpu()) {
      write_slot(plane, slot, static_cast<std::uint8_t*>(tensor.data) + offset);
    } else {
      staging.resize(bytes);
      write_slot(plane, slot, staging.data());
      copy_bytes(staging.data(), bytes, tensor, offset);
    }
    offset += bytes;
  }
  return tensor;
}

std::optional<StoredTensor> as_one_tensor(const std::vector<Plane>& planes) {
  StoredTensor whole = planes.front().stored;
  whole.bytes = 0;
  for (const Plane& plane : planes) {
    if (plane.repack != nullptr || plane.stored.name != whole.name) return std::nullopt;
    whole.bytes += plane.stored.bytes;
  }
  return whole.offset % size_of(planes.front().dtype) == 0 ? std::optional(whole) : std::nullopt;
}

}  // namespace moefuse::checkpoint
