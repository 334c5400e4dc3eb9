// The driver and NVRTC, in one library. Work runs when the host waits for any of it.
#include "cuda/runtime/driver.h"

#include <dlfcn.h>
#include <fmt/format.h>
#include <spawn.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <functional>
#include <map>
#include <mutex>
#include <optional>
#include <span>
#include <utility>

#include "cuda/emulator/instructions.h"

namespace moefuse::emulator {
namespace {

namespace cu = cuda::cu;

constexpr int kErrorInvalidValue = 1;
constexpr int kCudaMajor = 13;

using Graph = Queue;

struct Stream {
  Queue queue;
  std::optional<Graph> captured;
  std::uint64_t capture_id = 0;
};

struct Kernel {
  void (*entry)(const void*);
  int params_bytes;
};

struct Device {
  std::mutex mutex;
  // The first is the default one. None is freed, since the library knows them by their addresses.
  std::deque<Stream> streams{1};
  // Their sizes, by address.
  std::map<void*, std::size_t> allocations;
};

// Never destroyed, because memory is freed at exit.
Device& device = *new Device;

int queue(Stream* stream, Work work) {
  const std::scoped_lock lock(device.mutex);
  if (stream == nullptr) stream = &device.streams.front();
  (stream->captured ? *stream->captured : stream->queue).push_back(std::move(work));
  return 0;
}

void protect_memory(int access) {
  for (const auto& [address, bytes] : device.allocations) mprotect(address, bytes, access);
}

// The device's memory is open only in here, so host code that touches it faults, as with a GPU.
int finish_all_work(const std::function<void()>& then = [] {}) {
  const std::scoped_lock lock(device.mutex);
  std::vector<Queue*> queues;
  for (Stream& stream : device.streams) queues.push_back(&stream.queue);
  protect_memory(PROT_READ | PROT_WRITE);
  run(queues);
  then();
  protect_memory(PROT_NONE);
  return 0;
}

template <typename T>
int answer(T* place, std::type_identity_t<T> value) {
  *place = value;
  return 0;
}

template <typename T>
int destroy(T* object) {
  delete object;
  return 0;
}

void* build(const char* source) {
  const std::string stem = std::filesystem::temp_directory_path() /
                           fmt::format("moefuse-{}-{}", getpid(), fmt::ptr(source));
  std::ofstream(stem + ".cu") << source;
  std::vector<std::string> words = {MOEFUSE_TRANSLATE, stem + ".cu", stem + ".so", MOEFUSE_OPTIONS};
  std::vector<char*> arguments(words.size() + 1);
  std::ranges::transform(words, arguments.begin(), [](std::string& word) { return word.data(); });
  pid_t child = 0;
  int status = posix_spawn(&child, arguments[0], nullptr, nullptr, arguments.data(), environ);
  if (status == 0) waitpid(child, &status, 0);
  void* const library = dlopen((stem + ".so").c_str(), RTLD_NOW);
  if (status != 0 || library == nullptr) fault("could not build " + stem + ".cu");
  for (const char* suffix : {".cu", ".so"}) std::filesystem::remove(stem + suffix);
  return library;
}

}  // namespace

// NOLINTBEGIN(readability-identifier-naming): these names are CUDA's.
extern "C" {

// A "cubin" is the program's source, whose headers are read from the tree when it is loaded.
int nvrtcVersion(int* major, int* minor) { return answer(major, kCudaMajor) + answer(minor, 0); }
int nvrtcCreateProgram(std::string** program, const char* source) {
  return answer(program, new std::string(source));
}
int nvrtcDestroyProgram(std::string** program) { return destroy(*program); }
// The first line says what NVRTC would define.
int nvrtcCompileProgram(std::string* program, int count, const char* const* options) {
  for (const std::string_view option : std::span(options, count)) {
    if (!option.starts_with("--gpu-architecture=")) continue;
    program->insert(0, fmt::format("#define __CUDA_ARCH__ {}0\n",
                                   std::atoi(option.data() + option.find('_') + 1)));
  }
  return 0;
}
int nvrtcGetProgramLogSize(void* /*program*/, std::size_t* size) { return answer(size, 0); }
int nvrtcGetCUBINSize(std::string* program, std::size_t* size) {
  return answer(size, program->size());
}
int nvrtcGetCUBIN(std::string* program, char* cubin) {
  std::ranges::copy(*program, cubin);
  return 0;
}
int nvrtcGetPTXSize(std::string* program, std::size_t* size) {
  return nvrtcGetCUBINSize(program, size);
}
int nvrtcGetPTX(std::string* program, char* ptx) { return nvrtcGetCUBIN(program, ptx); }

int cuDriverGetVersion(int* version) { return answer(version, 1000 * kCudaMajor); }
int cuDeviceGetCount(int* count) { return answer(count, 1); }
int cuDeviceGetName(char* name) {
  std::ranges::copy("emulated Hopper", name);
  return 0;
}
int cuDeviceGetAttribute(int* value, int attribute) {
  const std::map<int, int> values = {{cu::kMultiprocessorCount, kMultiprocessors},
                                     {cu::kL2CacheSize, 2 << 20},
                                     {cu::kMaxSharedBytesOptIn, 227 << 10},
                                     {cu::kComputeCapabilityMajor, 9},
                                     {cu::kComputeCapabilityMinor, 0}};
  return answer(value, values.at(attribute));
}

int cuMemAlloc_v2(void** address, std::size_t bytes) {
  *address = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (*address == MAP_FAILED) return cu::kErrorOutOfMemory;
  std::memset(*address, 0xFF, bytes);
  mprotect(*address, bytes, PROT_NONE);
  const std::scoped_lock lock(device.mutex);
  device.allocations.emplace(*address, bytes);
  return 0;
}
int cuMemFree_v2(void* address) {
  return finish_all_work([&] { munmap(address, device.allocations.extract(address).mapped()); });
}
int cuMemAllocHost_v2(void** address, std::size_t bytes) {
  return answer(address, std::malloc(bytes));
}
int cuMemFreeHost(void* address) {
  return finish_all_work([&] { std::free(address); });
}
int cuMemcpy(void* to, const void* from, std::size_t bytes) {
  return finish_all_work([&] { std::memcpy(to, from, bytes); });
}
int cuMemcpy2DUnaligned_v2(const cu::Copy2D* copy) {
  return finish_all_work([&] {
    for (std::size_t row = 0; row < copy->rows; ++row) {
      const auto row_of = [&](const cu::CopySide& side) {
        return std::bit_cast<char*>(side.address + row * side.pitch);
      };
      std::memcpy(row_of(copy->destination), row_of(copy->source), copy->row_bytes);
    }
  });
}
int cuMemsetD8Async(void* address, unsigned char value, std::size_t bytes, Stream* stream) {
  return queue(stream, [=] { std::memset(address, value, bytes); });
}

int cuStreamCreate(Stream** stream) {
  const std::scoped_lock lock(device.mutex);
  return answer(stream, &device.streams.emplace_back());
}
int cuStreamSynchronize() { return finish_all_work(); }
int cuStreamGetCaptureInfo_v2(Stream* stream, int* status, std::uint64_t* id, Graph** graph) {
  if (stream == nullptr || !stream->captured) return answer(status, 0);
  *id = stream->capture_id;
  *graph = &*stream->captured;
  return answer(status, 1);
}
int cuStreamBeginCapture_v2(Stream* stream) {
  static std::uint64_t captures = 0;
  stream->capture_id = ++captures;
  return answer(&stream->captured, Graph());
}
int cuUserObjectCreate(std::shared_ptr<void>** object, void* data, void (*destroy)(void*)) {
  return answer(object, new std::shared_ptr<void>(data, destroy));
}
// Every copy of the graph, and every launch, then holds it.
int cuGraphRetainUserObject(Graph* graph, std::shared_ptr<void>* object) {
  graph->emplace_back([kept = std::move(*object)] {});
  delete object;
  return 0;
}
int cuStreamEndCapture(Stream* stream, Graph** graph) {
  return answer(graph, new Graph(std::exchange(stream->captured, {}).value_or(Graph())));
}
int cuGraphInstantiateWithFlags(Graph** executable, Graph* graph) {
  return answer(executable, new Graph(*graph));
}
int cuGraphLaunch(Graph* graph, Stream* stream) {
  for (const Work& work : *graph) queue(stream, work);
  return 0;
}
int cuGraphDestroy(Graph* graph) { return destroy(graph); }
int cuGraphExecDestroy(Graph* graph) { return destroy(graph); }

int cuModuleLoadData(void** module, const char* source) { return answer(module, build(source)); }
int cuModuleGetFunction(Kernel** kernel, void* module, const char* name) {
  const auto symbol = [&](const char* suffix) {
    return dlsym(module, (std::string(name) + suffix).c_str());
  };
  if (symbol("_entry") == nullptr) return kErrorInvalidValue;
  return answer(kernel, new Kernel{std::bit_cast<void (*)(const void*)>(symbol("_entry")),
                                   *static_cast<int*>(symbol("_bytes"))});
}

int cuLaunchKernelEx(const cu::LaunchConfig* config, const Kernel* kernel, void** params) {
  Launch launch = {kernel->entry, {}, config->grid[0], config->block[0], 1, config->shared_bytes};
  for (const cu::LaunchAttribute& attribute :
       std::span(config->attributes, config->num_attributes)) {
    if (attribute.id == cu::kClusterDimension) launch.cluster_blocks = attribute.value[0];
  }
  launch.params.resize(kernel->params_bytes / sizeof(Block::Kilobyte) + 1);
  std::memcpy(launch.params.data(), params[0], kernel->params_bytes);
  return queue(static_cast<Stream*>(config->stream), std::move(launch));
}

int cuTensorMapEncodeTiled(TensorMap* map, int /*type*/, std::uint32_t rank, const char* base,
                           const std::uint64_t* sizes, const std::uint64_t* strides,
                           const std::uint32_t* box, const std::uint32_t* /*steps*/,
                           int /*interleave*/, int swizzle) {
  if (rank != 3 || (std::bit_cast<Bits>(base) | strides[0] | strides[1] | box[0]) % 16 != 0) {
    return kErrorInvalidValue;
  }
  return answer(map, {base,
                      {sizes[0], sizes[1], sizes[2]},
                      {strides[0], strides[1]},
                      {box[0], box[1], box[2]},
                      swizzle == cu::kTensorMapSwizzle128});
}

// These have nothing to do, and their results keep the values that they had.
#define MOEFUSE_SUCCEEDS(name) \
  int name() { return 0; }
MOEFUSE_SUCCEEDS(nvrtcGetProgramLog)
MOEFUSE_SUCCEEDS(cuInit)
MOEFUSE_SUCCEEDS(cuGetErrorName)
MOEFUSE_SUCCEEDS(cuGetErrorString)
MOEFUSE_SUCCEEDS(cuDeviceGet)
MOEFUSE_SUCCEEDS(cuDevicePrimaryCtxRetain)
MOEFUSE_SUCCEEDS(cuCtxGetCurrent)
MOEFUSE_SUCCEEDS(cuCtxPushCurrent_v2)
MOEFUSE_SUCCEEDS(cuCtxPopCurrent_v2)
MOEFUSE_SUCCEEDS(cuStreamDestroy_v2)
MOEFUSE_SUCCEEDS(cuThreadExchangeStreamCaptureMode)
MOEFUSE_SUCCEEDS(cuGraphUpload)
MOEFUSE_SUCCEEDS(cuEventCreate)
MOEFUSE_SUCCEEDS(cuEventRecord)
MOEFUSE_SUCCEEDS(cuEventSynchronize)
MOEFUSE_SUCCEEDS(cuEventElapsedTime)
MOEFUSE_SUCCEEDS(cuEventDestroy_v2)
MOEFUSE_SUCCEEDS(cuFuncGetAttribute)
MOEFUSE_SUCCEEDS(cuFuncSetAttribute)
}
// NOLINTEND(readability-identifier-naming)

}  // namespace moefuse::emulator
