// What a compiled shader needs of the emulator. It includes nothing, since shaders see it.
#pragma once

extern "C" {

// Runs one thread of a kernel. A scalar's buffer is its address.
using EmulatedThread = void (*)(void* const* buffers, unsigned x, unsigned y);

// Runs a grid of `width` by `height` threads, in threadgroups of `group_width` by 1. Returns null,
// or what the kernel did that Metal leaves undefined.
const char* emulator_dispatch(EmulatedThread body, void* const* buffers, unsigned width,
                              unsigned height, unsigned group_width, bool reversed);

// Waits for the 32 lanes, and gives each all of their values, in the order in which they run.
const unsigned* emulator_exchange(unsigned value);
void emulator_barrier();

// Out of the reach of fast-math, like Metal's `precise` functions.
float emulator_exp(float x);
float emulator_sqrt(float x);
}
