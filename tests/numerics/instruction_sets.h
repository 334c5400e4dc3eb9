#pragma once

#include <gtest/gtest.h>
#include <hwy/targets.h>

#include <cstdint>
#include <string>

#include "cpu/backend.h"

namespace moefuse::test {

// Each one that is both compiled in and able to run here.
template <typename Body>
void for_each_instruction_set(const Body& body) {
  std::string previous;
  // The best target has the lowest bit.
  for (std::int64_t targets = hwy::SupportedTargets(); targets != 0; targets &= targets - 1) {
    hwy::SetSupportedTargetsForTest(targets);
    if (cpu::instruction_set() == previous) continue;
    previous = cpu::instruction_set();
    SCOPED_TRACE(previous);
    body();
  }
  hwy::SetSupportedTargetsForTest(0);
}

}  // namespace moefuse::test
