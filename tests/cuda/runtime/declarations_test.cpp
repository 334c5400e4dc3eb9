// Holds our declarations of the driver and NVRTC to the toolkit's headers, at compile time.
#include <cuda.h>
#include <cudaTypedefs.h>
#include <gtest/gtest.h>
#include <nvrtc.h>

#include <cstddef>
#include <type_traits>

#include "cuda/jit/nvrtc.h"
#include "cuda/runtime/device.h"
#include "cuda/runtime/driver.h"

namespace moefuse::cuda {
namespace {

// Whether a value of one type can be passed where the other is expected.
template <typename Ours, typename Theirs>
constexpr bool passes_as() {
  if constexpr (std::is_pointer_v<Ours> && std::is_pointer_v<Theirs>) {
    using OurTarget = std::remove_cv_t<std::remove_pointer_t<Ours>>;
    using TheirTarget = std::remove_cv_t<std::remove_pointer_t<Theirs>>;
    if constexpr (std::is_void_v<OurTarget> || std::is_void_v<TheirTarget>) {
      return std::is_void_v<OurTarget> &&
             (std::is_void_v<TheirTarget> || std::is_class_v<TheirTarget>);
    } else if constexpr (std::is_function_v<OurTarget>) {
      return std::is_same_v<OurTarget, TheirTarget>;
    } else {
      return passes_as<OurTarget, TheirTarget>();
    }
  } else {
    return sizeof(Ours) == sizeof(Theirs) && std::is_pointer_v<Ours> == std::is_pointer_v<Theirs> &&
           std::is_floating_point_v<Ours> == std::is_floating_point_v<Theirs>;
  }
}

template <typename Ours, typename Theirs>
constexpr bool kSamePrototype = false;

template <typename... Ours, typename Status, typename... Theirs>
constexpr bool kSamePrototype<int (*)(Ours...), Status(Theirs...)> = passes_as<int, Status>() &&
                                                                     (passes_as<Ours, Theirs>() &&
                                                                      ...);

// `function` arrives here after the header's macros have added its version suffix.
#define SPELLING(function) #function
#define SAME_FUNCTION(member, function)                                          \
  static_assert(kSamePrototype<decltype(member.unchecked), decltype(function)>); \
  static_assert(decltype(member)::kName == SPELLING(function))

SAME_FUNCTION(cu::Driver::init, cuInit);
SAME_FUNCTION(cu::Driver::get_version, cuDriverGetVersion);
SAME_FUNCTION(cu::Driver::get_error_name, cuGetErrorName);
SAME_FUNCTION(cu::Driver::get_error_string, cuGetErrorString);
SAME_FUNCTION(cu::Driver::device_get_count, cuDeviceGetCount);
SAME_FUNCTION(cu::Driver::device_get, cuDeviceGet);
SAME_FUNCTION(cu::Driver::device_get_name, cuDeviceGetName);
SAME_FUNCTION(cu::Driver::device_get_attribute, cuDeviceGetAttribute);
SAME_FUNCTION(cu::Driver::primary_context_retain, cuDevicePrimaryCtxRetain);
SAME_FUNCTION(cu::Driver::context_get_current, cuCtxGetCurrent);
SAME_FUNCTION(cu::Driver::context_push, cuCtxPushCurrent);
SAME_FUNCTION(cu::Driver::context_pop, cuCtxPopCurrent);
SAME_FUNCTION(cu::Driver::mem_alloc, cuMemAlloc);
SAME_FUNCTION(cu::Driver::mem_free, cuMemFree);
SAME_FUNCTION(cu::Driver::mem_alloc_host, cuMemAllocHost);
SAME_FUNCTION(cu::Driver::mem_free_host, cuMemFreeHost);
SAME_FUNCTION(cu::Driver::copy, cuMemcpy);
SAME_FUNCTION(cu::Driver::copy_2d, cuMemcpy2DUnaligned);
SAME_FUNCTION(cu::Driver::fill_async, cuMemsetD8Async);
SAME_FUNCTION(cu::Driver::stream_create, cuStreamCreate);
SAME_FUNCTION(cu::Driver::stream_destroy, cuStreamDestroy);
SAME_FUNCTION(cu::Driver::stream_synchronize, cuStreamSynchronize);
static_assert(kSamePrototype<decltype(cu::Driver::stream_get_capture_info.unchecked),
                             std::remove_pointer_t<PFN_cuStreamGetCaptureInfo_v11030>>);
SAME_FUNCTION(cu::Driver::stream_begin_capture, cuStreamBeginCapture);
SAME_FUNCTION(cu::Driver::stream_end_capture, cuStreamEndCapture);
SAME_FUNCTION(cu::Driver::exchange_capture_mode, cuThreadExchangeStreamCaptureMode);
SAME_FUNCTION(cu::Driver::graph_instantiate, cuGraphInstantiate);
SAME_FUNCTION(cu::Driver::graph_upload, cuGraphUpload);
SAME_FUNCTION(cu::Driver::graph_launch, cuGraphLaunch);
SAME_FUNCTION(cu::Driver::graph_destroy, cuGraphDestroy);
SAME_FUNCTION(cu::Driver::graph_exec_destroy, cuGraphExecDestroy);
SAME_FUNCTION(cu::Driver::user_object_create, cuUserObjectCreate);
SAME_FUNCTION(cu::Driver::graph_retain_user_object, cuGraphRetainUserObject);
SAME_FUNCTION(cu::Driver::event_create, cuEventCreate);
SAME_FUNCTION(cu::Driver::event_record, cuEventRecord);
SAME_FUNCTION(cu::Driver::event_synchronize, cuEventSynchronize);
SAME_FUNCTION(cu::Driver::event_destroy, cuEventDestroy);
SAME_FUNCTION(cu::Driver::module_load, cuModuleLoadData);
SAME_FUNCTION(cu::Driver::module_get_function, cuModuleGetFunction);
SAME_FUNCTION(cu::Driver::function_get_attribute, cuFuncGetAttribute);
SAME_FUNCTION(cu::Driver::function_set_attribute, cuFuncSetAttribute);
SAME_FUNCTION(cu::Driver::launch, cuLaunchKernelEx);
SAME_FUNCTION(cu::Driver::tensor_map_encode, cuTensorMapEncodeTiled);
static_assert(
    kSamePrototype<decltype(cu::Driver::event_elapsed_ms.unchecked), decltype(cuEventElapsedTime)>);
static_assert(sizeof(cu::Driver) == (1 + 44) * sizeof(void*), "add the new function above");

SAME_FUNCTION(rtc::Functions::version, nvrtcVersion);
SAME_FUNCTION(rtc::Functions::create_program, nvrtcCreateProgram);
SAME_FUNCTION(rtc::Functions::destroy_program, nvrtcDestroyProgram);
SAME_FUNCTION(rtc::Functions::get_ptx_size, nvrtcGetPTXSize);
SAME_FUNCTION(rtc::Functions::get_ptx, nvrtcGetPTX);
SAME_FUNCTION(rtc::Functions::compile_program, nvrtcCompileProgram);
SAME_FUNCTION(rtc::Functions::get_log_size, nvrtcGetProgramLogSize);
SAME_FUNCTION(rtc::Functions::get_log, nvrtcGetProgramLog);
SAME_FUNCTION(rtc::Functions::get_cubin_size, nvrtcGetCUBINSize);
SAME_FUNCTION(rtc::Functions::get_cubin, nvrtcGetCUBIN);
static_assert(sizeof(rtc::Functions) == (1 + 10) * sizeof(void*), "add the new function above");

static_assert(CUDA_SUCCESS == 0 && NVRTC_SUCCESS == 0);
static_assert(cu::kErrorOutOfMemory == CUDA_ERROR_OUT_OF_MEMORY);
static_assert(cu::kErrorNoDevice == CUDA_ERROR_NO_DEVICE);
static_assert(cu::kMultiprocessorCount == CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT);
static_assert(cu::kL2CacheSize == CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE);
static_assert(cu::kComputeCapabilityMajor == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR);
static_assert(cu::kMaxSharedBytesOptIn == CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN);
static_assert(cu::kComputeCapabilityMinor == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR);
static_assert(cu::kCaptureModeGlobal == CU_STREAM_CAPTURE_MODE_GLOBAL);
static_assert(cu::kCaptureModeRelaxed == CU_STREAM_CAPTURE_MODE_RELAXED);
static_assert(cu::kCaptureStatusNone == CU_STREAM_CAPTURE_STATUS_NONE);
static_assert(cu::kCaptureStatusActive == CU_STREAM_CAPTURE_STATUS_ACTIVE);
static_assert(cu::kUserObjectNoDestructorSync == CU_USER_OBJECT_NO_DESTRUCTOR_SYNC);
static_assert(cu::kGraphUserObjectMove == CU_GRAPH_USER_OBJECT_MOVE);
static_assert(cu::kStreamNonBlocking == CU_STREAM_NON_BLOCKING);
static_assert(cu::kEventDefault == CU_EVENT_DEFAULT);
static_assert(cu::kMemoryTypeUnified == CU_MEMORYTYPE_UNIFIED);
static_assert(cu::kMaxDynamicSharedBytes == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES);
static_assert(cu::kClusterDimension == CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION);
static_assert(cu::kProgrammaticStreamSerialization ==
              CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION);
static_assert(cu::kTensorMapUint8 == CU_TENSOR_MAP_DATA_TYPE_UINT8);
static_assert(cu::kTensorMapNoInterleave == CU_TENSOR_MAP_INTERLEAVE_NONE);
static_assert(cu::kTensorMapNoSwizzle == CU_TENSOR_MAP_SWIZZLE_NONE);
static_assert(cu::kTensorMapSwizzle128 == CU_TENSOR_MAP_SWIZZLE_128B);
static_assert(cu::kTensorMapL2Promotion128 == CU_TENSOR_MAP_L2_PROMOTION_L2_128B);
static_assert(cu::kTensorMapL2Promotion256 == CU_TENSOR_MAP_L2_PROMOTION_L2_256B);
static_assert(cu::kTensorMapFillZero == CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);

static_assert(sizeof(TensorMap) == sizeof(CUtensorMap) && alignof(CUtensorMap) <= 128);

#define SAME_OFFSET(Ours, ours, Theirs, theirs) \
  static_assert(offsetof(Ours, ours) == offsetof(Theirs, theirs))

static_assert(sizeof(cu::Copy2D) == sizeof(CUDA_MEMCPY2D));
SAME_OFFSET(cu::Copy2D, source.x_bytes, CUDA_MEMCPY2D, srcXInBytes);
SAME_OFFSET(cu::Copy2D, source.y, CUDA_MEMCPY2D, srcY);
SAME_OFFSET(cu::Copy2D, source.memory_type, CUDA_MEMCPY2D, srcMemoryType);
SAME_OFFSET(cu::Copy2D, source.address, CUDA_MEMCPY2D, srcDevice);
SAME_OFFSET(cu::Copy2D, source.pitch, CUDA_MEMCPY2D, srcPitch);
SAME_OFFSET(cu::Copy2D, destination.x_bytes, CUDA_MEMCPY2D, dstXInBytes);
SAME_OFFSET(cu::Copy2D, destination.y, CUDA_MEMCPY2D, dstY);
SAME_OFFSET(cu::Copy2D, destination.memory_type, CUDA_MEMCPY2D, dstMemoryType);
SAME_OFFSET(cu::Copy2D, destination.address, CUDA_MEMCPY2D, dstDevice);
SAME_OFFSET(cu::Copy2D, destination.pitch, CUDA_MEMCPY2D, dstPitch);
SAME_OFFSET(cu::Copy2D, row_bytes, CUDA_MEMCPY2D, WidthInBytes);
SAME_OFFSET(cu::Copy2D, rows, CUDA_MEMCPY2D, Height);

static_assert(sizeof(cu::LaunchAttribute) == sizeof(CUlaunchAttribute));
static_assert(alignof(cu::LaunchAttribute) == alignof(CUlaunchAttribute));
SAME_OFFSET(cu::LaunchAttribute, id, CUlaunchAttribute, id);
SAME_OFFSET(cu::LaunchAttribute, value, CUlaunchAttribute,
            value.programmaticStreamSerializationAllowed);

static_assert(sizeof(cu::LaunchConfig) == sizeof(CUlaunchConfig));
SAME_OFFSET(cu::LaunchConfig, grid, CUlaunchConfig, gridDimX);
SAME_OFFSET(cu::LaunchConfig, block, CUlaunchConfig, blockDimX);
SAME_OFFSET(cu::LaunchConfig, shared_bytes, CUlaunchConfig, sharedMemBytes);
SAME_OFFSET(cu::LaunchConfig, stream, CUlaunchConfig, hStream);
SAME_OFFSET(cu::LaunchConfig, attributes, CUlaunchConfig, attrs);
SAME_OFFSET(cu::LaunchConfig, num_attributes, CUlaunchConfig, numAttrs);

// Without a driver this is the toolkit's stub, which has the same symbols.
TEST(Declarations, EverySymbolIsInTheDriver) {
  const SharedLibrary stub(MOEFUSE_DRIVER_LIBRARY);
  if (!stub.is_loaded()) GTEST_SKIP() << stub.error();
  EXPECT_NE(cu::Driver{stub}.launch.unchecked, nullptr);
}

}  // namespace
}  // namespace moefuse::cuda
