// For the files that implement device.h.
#pragma once

#include <memory>

#include "cuda/runtime/device.h"
#include "cuda/runtime/driver.h"
#include "moefuse/error.h"

namespace moefuse::cuda {

// Lets this thread allocate, free and load modules while a stream is capturing in global mode,
// which is PyTorch's. Those calls would otherwise fail and spoil the capture.
class RelaxedCapture {
 public:
  RelaxedCapture() : exchanged_(driver().exchange_capture_mode.unchecked(&mode_) == 0) {}
  ~RelaxedCapture() {
    if (exchanged_) driver().exchange_capture_mode.unchecked(&mode_);
  }
  RelaxedCapture(const RelaxedCapture&) = delete;
  RelaxedCapture& operator=(const RelaxedCapture&) = delete;

 private:
  int mode_ = cu::kCaptureModeRelaxed;
  bool exchanged_;
};

// Owns a driver object, which `release` gives back on whichever thread drops it last.
template <typename Release>
std::shared_ptr<void> own(int device, void* object, Release release) {
  return {object, [device, release](void* dropped) {
            try {
              const ContextScope context(device);
              const RelaxedCapture relaxed;
              release(dropped);
            } catch (const DeviceError&) {
              // At exit the driver may have shut down first, and taken the object with it.
            }
          }};
}

}  // namespace moefuse::cuda
