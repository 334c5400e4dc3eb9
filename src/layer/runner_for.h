#pragma once

#include <memory>

#include "core/validate.h"
#include "cpu/backend.h"
#include "cuda/launch/backend.h"
#include "cuda/runtime/device.h"

namespace moefuse {

// Validates an `ExpertsSpec` or a `LayerSpec`, and hands it to the device's back end.
template <typename Spec>
std::shared_ptr<const detail::Runner> runner_for(const Spec& spec, Device device) {
  validate(spec);
  validate_has_data(spec);
  if (device.kind == DeviceKind::kCpu) return cpu::make_runner(spec);
  cuda::require_available(device.index);
  return cuda::make_runner(spec);
}

}  // namespace moefuse
