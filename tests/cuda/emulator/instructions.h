// The PTX instructions that the kernels use, as the PTX ISA describes them.
#pragma once

#include <bit>
#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "cuda/emulator/machine.h"

namespace moefuse::emulator {

struct Instruction;

// One thread's operands of one instruction, in the order written, without brackets and braces.
struct Arguments {
  const Instruction* instruction;
  Operand* operands;
  Operand* registers;

  const std::string& opcode() const;
  int count() const;
  Operand operand(int index) const;
  Bits bits(int index) const;
  void set(int index, Bits value) const;

  std::uint32_t word(int index) const { return static_cast<std::uint32_t>(bits(index)); }
  float real(int index) const { return std::bit_cast<float>(word(index)); }
  void set_real(int index, float value) const { set(index, std::bit_cast<std::uint32_t>(value)); }
  template <typename T>
  T* pointer(int index) const {
    return std::bit_cast<T*>(bits(index));
  }
};

using Behaviour = std::function<void(Arguments&)>;

struct Definition {
  // A regular expression for the whole opcode.
  const char* opcodes;
  Behaviour behaviour;
};

// For an instruction that all 32 lanes must reach together.
Behaviour for_warp(std::function<void(const Lanes&)> behaviour);

std::vector<Definition> scalar_instructions();
std::vector<Definition> warp_instructions();
std::vector<Definition> memory_instructions();

// What the driver encodes in a CUtensorMap.
struct TensorMap {
  const char* base;
  std::array<std::uint64_t, 3> sizes;
  std::array<std::uint64_t, 2> strides;
  std::array<std::uint32_t, 3> box;
  bool swizzled;
};

// The 128-byte swizzle, which depends on the address alone.
constexpr std::uint32_t swizzle(std::uint32_t address) { return address ^ (address >> 7 & 7) << 4; }

}  // namespace moefuse::emulator
