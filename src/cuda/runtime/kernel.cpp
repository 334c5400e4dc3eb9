// Loading and launching kernels, and the tensor maps that they take.
#include <fmt/format.h>
#include <fmt/ranges.h>

#include <map>
#include <mutex>
#include <utility>

#include "core/fail.h"
#include "cuda/runtime/context.h"

namespace moefuse::cuda {
namespace {

constexpr std::size_t kMaxTensorMapRank = 5;
constexpr std::uint32_t kSwizzledRowBytes = 128;

struct Modules {
  std::mutex mutex;
  // By device and cubin. The key also keeps the image alive, for a driver that loads lazily.
  std::map<std::pair<int, std::string>, cu::Handle> loaded;
};

Modules& modules() {
  static auto& all = *new Modules;
  return all;
}

cu::Handle module_of(int device, std::span<const char> cubin) {
  auto& [key, module] =
      *modules().loaded.try_emplace({device, std::string(cubin.begin(), cubin.end())}).first;
  if (module == nullptr) {
    cu::Handle loaded = nullptr;
    driver().module_load(&loaded, key.second.data());
    module = loaded;
  }
  return module;
}

// Never lowers the limit, which every `Kernel` of this function shares.
void allow_shared_bytes(cu::Handle function, int bytes) {
  int limit = 0;
  driver().function_get_attribute(&limit, cu::kMaxDynamicSharedBytes, function);
  if (bytes > limit) driver().function_set_attribute(function, cu::kMaxDynamicSharedBytes, bytes);
}

}  // namespace

Kernel::Kernel(int device, std::span<const char> cubin, const char* name, unsigned shared_bytes,
               bool starts_early)
    : shared_bytes_(shared_bytes), starts_early_(starts_early) {
  const ContextScope context(device);
  const RelaxedCapture relaxed;
  const std::scoped_lock lock(modules().mutex);
  try {
    driver().module_get_function(&function_, module_of(device, cubin), name);
    allow_shared_bytes(function_, static_cast<int>(shared_bytes));
  } catch (const DeviceError& error) {
    fail<DeviceError>("kernel {}, with {} bytes of dynamic shared memory: {}", name, shared_bytes,
                      error.what());
  }
}

void Kernel::launch(LaunchShape shape, const void* params, Stream stream) const {
  const std::array<cu::LaunchAttribute, 2> attributes = {
      {{.id = cu::kProgrammaticStreamSerialization, .value = {starts_early_}},
       {.id = cu::kClusterDimension, .value = {static_cast<int>(shape.cluster_blocks), 1, 1}}}};
  const cu::LaunchConfig config{.grid = {shape.blocks, 1, 1},
                                .block = {shape.threads, 1, 1},
                                .shared_bytes = shared_bytes_,
                                .stream = stream.handle,
                                .attributes = attributes.data(),
                                .num_attributes = shape.cluster_blocks > 1 ? 2U
                                                  : starts_early_          ? 1U
                                                                           : 0U};
  // The driver only reads it.
  void* argument = const_cast<void*>(params);
  driver().launch(&config, function_, &argument, nullptr);
}

TensorMap make_tensor_map(int device, const void* base, std::span<const std::uint64_t> sizes,
                          std::span<const std::uint64_t> strides,
                          std::span<const std::uint32_t> box, L2Fetch fetch) {
  const auto refuse = [&](std::string_view reason) {
    fail<DeviceError>("tensor map at {} with sizes [{}], strides [{}] and box [{}]: {}", base,
                      fmt::join(sizes, ", "), fmt::join(strides, ", "), fmt::join(box, ", "),
                      reason);
  };
  const std::size_t rank = sizes.size();
  if (rank > kMaxTensorMapRank || box.size() != rank || strides.size() + 1 != rank) {
    refuse("expected 1 to 5 sizes, as many box sides and one stride fewer");
  }
  // The driver wants a pointer even where there are no strides.
  std::array<std::uint64_t, kMaxTensorMapRank> padded_strides{};
  std::ranges::copy(strides, padded_strides.begin());
  constexpr std::array<std::uint32_t, kMaxTensorMapRank> kEveryElement = {1, 1, 1, 1, 1};

  const ContextScope context(device);
  // A kernel needs 64, but CUDA 13's header declares the driver's argument with 128.
  alignas(128) TensorMap map{};
  try {
    driver().tensor_map_encode(
        &map, cu::kTensorMapUint8, rank, const_cast<void*>(base), sizes.data(),
        padded_strides.data(), box.data(), kEveryElement.data(), cu::kTensorMapNoInterleave,
        box[0] < kSwizzledRowBytes ? cu::kTensorMapNoSwizzle : cu::kTensorMapSwizzle128,
        fetch == L2Fetch::kLine ? cu::kTensorMapL2Promotion128 : cu::kTensorMapL2Promotion256,
        cu::kTensorMapFillZero);
  } catch (const DeviceError& error) {
    refuse(error.what());
  }
  // A copy, or the caller's less aligned object could stand in for `map`.
  return {map.opaque};
}

}  // namespace moefuse::cuda
