// The part of the CUDA driver API that we call, declared here so that a build needs no toolkit.
// tests/cuda/runtime/declarations_test.cpp holds every line to cuda.h.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <string_view>

#include "cuda/runtime/shared_library.h"

namespace moefuse::cuda {
namespace cu {

// A context, stream, event, graph, user object, module or function.
using Handle = void*;
using Address = std::uint64_t;

constexpr int kErrorOutOfMemory = 2;
constexpr int kErrorNoDevice = 100;

constexpr int kMultiprocessorCount = 16;
constexpr int kL2CacheSize = 38;
constexpr int kComputeCapabilityMajor = 75;
constexpr int kComputeCapabilityMinor = 76;
constexpr int kMaxSharedBytesOptIn = 97;

constexpr int kCaptureModeGlobal = 0;
constexpr int kCaptureModeRelaxed = 2;
constexpr int kCaptureStatusNone = 0;
constexpr int kCaptureStatusActive = 1;
constexpr unsigned kUserObjectNoDestructorSync = 1;
constexpr unsigned kGraphUserObjectMove = 1;
constexpr unsigned kStreamNonBlocking = 1;
constexpr unsigned kEventDefault = 0;
constexpr int kMemoryTypeUnified = 4;
constexpr int kMaxDynamicSharedBytes = 8;
constexpr int kClusterDimension = 4;
constexpr int kProgrammaticStreamSerialization = 6;

constexpr int kTensorMapUint8 = 0;
constexpr int kTensorMapNoInterleave = 0;
constexpr int kTensorMapNoSwizzle = 0;
constexpr int kTensorMapSwizzle128 = 3;
constexpr int kTensorMapL2Promotion128 = 2;
constexpr int kTensorMapL2Promotion256 = 3;
constexpr int kTensorMapFillZero = 0;

struct CopySide {
  std::size_t x_bytes = 0;
  std::size_t y = 0;
  // The driver tells host memory from device memory by `address`.
  int memory_type = kMemoryTypeUnified;
  void* host = nullptr;
  Address address = 0;
  Handle array = nullptr;
  std::size_t pitch = 0;
};

struct Copy2D {
  CopySide source;
  CopySide destination;
  std::size_t row_bytes;
  std::size_t rows;
};

struct LaunchAttribute {
  int id;
  // A union, of which we set only ints at the start.
  alignas(8) std::array<int, 16> value;
};

struct LaunchConfig {
  std::array<unsigned, 3> grid;
  std::array<unsigned, 3> block;
  unsigned shared_bytes;
  Handle stream;
  const LaunchAttribute* attributes;
  unsigned num_attributes;
};

[[noreturn]] void fail_call(std::string_view symbol, int status);

template <Symbol kSymbol, typename... Args>
using Function = Imported<fail_call, kSymbol, Args...>;

// A name without the suffix that cuda.h gives it would bind to an older function.
struct Driver {
  const SharedLibrary& library;

  Function<"cuInit", unsigned> init{library};
  Function<"cuDriverGetVersion", int*> get_version{library};
  Function<"cuGetErrorName", int, const char**> get_error_name{library};
  Function<"cuGetErrorString", int, const char**> get_error_string{library};

  Function<"cuDeviceGetCount", int*> device_get_count{library};
  Function<"cuDeviceGet", int*, int> device_get{library};
  Function<"cuDeviceGetName", char*, int, int> device_get_name{library};
  Function<"cuDeviceGetAttribute", int*, int, int> device_get_attribute{library};
  Function<"cuDevicePrimaryCtxRetain", Handle*, int> primary_context_retain{library};
  Function<"cuCtxGetCurrent", Handle*> context_get_current{library};
  Function<"cuCtxPushCurrent_v2", Handle> context_push{library};
  Function<"cuCtxPopCurrent_v2", Handle*> context_pop{library};

  Function<"cuMemAlloc_v2", Address*, std::size_t> mem_alloc{library};
  Function<"cuMemFree_v2", Address> mem_free{library};
  Function<"cuMemAllocHost_v2", void**, std::size_t> mem_alloc_host{library};
  Function<"cuMemFreeHost", void*> mem_free_host{library};
  Function<"cuMemcpy", Address, Address, std::size_t> copy{library};
  Function<"cuMemcpy2DUnaligned_v2", const Copy2D*> copy_2d{library};
  Function<"cuMemsetD8Async", Address, unsigned char, std::size_t, Handle> fill_async{library};

  Function<"cuStreamCreate", Handle*, unsigned> stream_create{library};
  Function<"cuStreamDestroy_v2", Handle> stream_destroy{library};
  Function<"cuStreamSynchronize", Handle> stream_synchronize{library};
  // Drivers before CUDA 12.3 lack its _v3.
  Function<"cuStreamGetCaptureInfo_v2", Handle, int*, std::uint64_t*, Handle*, const Handle**,
           std::size_t*>
      stream_get_capture_info{library};
  Function<"cuStreamBeginCapture_v2", Handle, int> stream_begin_capture{library};
  Function<"cuStreamEndCapture", Handle, Handle*> stream_end_capture{library};
  Function<"cuThreadExchangeStreamCaptureMode", int*> exchange_capture_mode{library};

  Function<"cuGraphInstantiateWithFlags", Handle*, Handle, std::uint64_t> graph_instantiate{
      library};
  Function<"cuGraphUpload", Handle, Handle> graph_upload{library};
  Function<"cuGraphLaunch", Handle, Handle> graph_launch{library};
  Function<"cuGraphDestroy", Handle> graph_destroy{library};
  Function<"cuGraphExecDestroy", Handle> graph_exec_destroy{library};
  Function<"cuUserObjectCreate", Handle*, void*, void (*)(void*), unsigned, unsigned>
      user_object_create{library};
  Function<"cuGraphRetainUserObject", Handle, Handle, unsigned, unsigned> graph_retain_user_object{
      library};

  Function<"cuEventCreate", Handle*, unsigned> event_create{library};
  Function<"cuEventRecord", Handle, Handle> event_record{library};
  Function<"cuEventSynchronize", Handle> event_synchronize{library};
  // Its _v2 has the same arguments, but drivers before CUDA 12.8 lack it.
  Function<"cuEventElapsedTime", float*, Handle, Handle> event_elapsed_ms{library};
  Function<"cuEventDestroy_v2", Handle> event_destroy{library};

  Function<"cuModuleLoadData", Handle*, const void*> module_load{library};
  Function<"cuModuleGetFunction", Handle*, Handle, const char*> module_get_function{library};
  Function<"cuFuncGetAttribute", int*, int, Handle> function_get_attribute{library};
  Function<"cuFuncSetAttribute", Handle, int, int> function_set_attribute{library};
  Function<"cuLaunchKernelEx", const LaunchConfig*, Handle, void**, void**> launch{library};
  Function<"cuTensorMapEncodeTiled", void*, int, std::uint32_t, void*, const std::uint64_t*,
           const std::uint64_t*, const std::uint32_t*, const std::uint32_t*, int, int, int, int>
      tensor_map_encode{library};
};

}  // namespace cu

// Loads libcuda on first use, or throws `DeviceError`. It does not call cuInit.
const cu::Driver& driver();

}  // namespace moefuse::cuda
