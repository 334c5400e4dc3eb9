"""Prints src/core/code_books.h, from the data of the `gguf` package."""

import textwrap

import gguf.quants
import numpy as np

BOOKS = ("IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S")

HEADER = """\
// The code books of GGUF's i-quants. tools/code_books.py writes this file from the data of the
// `gguf` package (MIT licence, Copyright (c) 2023 Georgi Gerganov), which is part of llama.cpp.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

namespace moefuse {

// An entry has a hexadecimal digit for each of its weights, the first weight's lowest. The digit is
// the place of that weight's magnitude in `levels`.
template <typename Entry, std::size_t kEntries, std::size_t kLevels>
struct CodeBook {
  static constexpr int kWeights = 2 * sizeof(Entry);

  std::array<std::uint8_t, kLevels> levels;
  std::array<Entry, kEntries> entries;
};

// clang-format off
"""


def book(name: str) -> str:
    kind = getattr(gguf.quants, name)
    kind.init_grid()
    size, weights = kind.grid_shape
    digits = np.searchsorted(kind.grid_map, kind.grid.reshape(size, weights))
    entries = ", ".join("0x" + "".join(map(str, entry[::-1])) for entry in digits)
    return (
        f"inline constexpr CodeBook<std::uint{4 * weights}_t, {size}, {len(kind.grid_map)}> "
        f"k{name.title().replace('_', '')}Book = {{\n"
        f"  {{{', '.join(map(str, kind.grid_map))}}}, {{\n"
        f"{textwrap.fill(entries, 100, initial_indent='  ', subsequent_indent='  ')}}}}};\n"
    )


def source() -> str:
    values = ", ".join(map(str, gguf.quants.IQ4_NL.kvalues))
    four_bits = f"inline constexpr std::array<std::int8_t, 16> kIq4Values = {{\n  {values}}};\n"
    tables = "\n".join([four_bits, *map(book, BOOKS)])
    return f"{HEADER}{tables}// clang-format on\n\n}}  // namespace moefuse\n"


if __name__ == "__main__":
    print(source(), end="")
