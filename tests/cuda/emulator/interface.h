// What a translated kernel calls in the emulator.
#pragma once

namespace moefuse::emulator {

using Bits = unsigned long long;

// An input's value, or the place of an output, which may be read too.
struct Operand {
  Bits bits;
  void* place;
  int bytes;
};

struct Index {
  unsigned x;
};

struct Position {
  Index thread;
  Index block;
  Index blocks;
  char* shared_memory;
};

// These are for the running thread. `ptx` must be a literal, since its address names it.
void execute(const char* ptx, Operand* operands);
const Position& position();
unsigned shared_address(const void* pointer);

}  // namespace moefuse::emulator
