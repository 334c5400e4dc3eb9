#pragma once

#include <memory>

#include "core/validate.h"
#include "cpu/backend.h"
#include "cuda/launch/backend.h"

namespace moefuse {

// Validates an `ExpertsSpec` or a `LayerSpec`, and hands it to the device's back end.
template <typename Spec>
std::shared_ptr<const detail::Runner> runner_for(const Spec& spec, Device device) {
  validate(spec);
  validate_has_data(spec);
  if (device.kind == DeviceKind::kCpu) return cpu::make_runner(LayerParts(spec));
  return cuda::make_runner(LayerParts(spec), device.index);
}

// For a spec that has been validated.
inline std::shared_ptr<const detail::RouterRunner> router_for(const LayerSpec& spec) {
  const Device device = spec.experts.gate_up.device;
  if (device.kind == DeviceKind::kCpu) return cpu::make_runner(Router(spec));
  return cuda::make_runner(Router(spec), device.index);
}

}  // namespace moefuse
