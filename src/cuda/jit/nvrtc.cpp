#include "cuda/jit/nvrtc.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <memory>
#include <optional>
#include <utility>

#include "core/fail.h"
#include "cuda/runtime/driver.h"

namespace moefuse::cuda {
namespace {

namespace fs = std::filesystem;

// Earlier releases make each wgmma wait for the one before it.
constexpr std::pair kOldestRelease = {12, 4};

std::pair<int, int> release_of(const SharedLibrary& library) {
  std::pair<int, int> release;
  rtc::Functions{library}.version(&release.first, &release.second);
  return release;
}

// A driver cannot load the cubins of a later major version. Asking it starts no GPU.
bool driver_is_for_cuda_12() {
  const SharedLibrary library("libcuda.so.1");
  int version = 0;
  return library.is_loaded() &&
         decltype(cu::Driver::get_version)(library).unchecked(&version) == 0 &&
         version / 1000 == 12;
}

// Best first.
std::vector<fs::path> candidates() {
  // The empty folder leaves the search to the dynamic loader.
  std::vector<fs::path> folders = {""};
  if (const fs::path home = path_from_environment("CUDA_HOME"); !home.empty()) {
    folders.insert(folders.end(), {home / "lib64", home / "lib"});
  }
  folders.emplace_back("/usr/local/cuda/lib64");
  std::vector<fs::path> files;
  for (const fs::path& folder : folders) {
    files.insert(files.end(), {folder / "libnvrtc.so.13", folder / "libnvrtc.so.12"});
  }
  if (driver_is_for_cuda_12()) {
    std::stable_partition(files.begin(), files.end(),
                          [](const fs::path& file) { return file.extension() == ".12"; });
  }
  return files;
}

// If all are too old, the first, so that the error can name it.
SharedLibrary find_library() {
  if (const fs::path named = path_from_environment("MOEFUSE_NVRTC"); !named.empty()) {
    SharedLibrary library(named);
    if (library.is_loaded()) return library;
    fail<DeviceError>("MOEFUSE_NVRTC: expected NVRTC's library file, got '{}' ({})", named.string(),
                      library.error());
  }
  std::optional<SharedLibrary> too_old;
  for (const fs::path& file : candidates()) {
    SharedLibrary library(file);
    if (!library.is_loaded()) continue;
    if (release_of(library) >= kOldestRelease) return library;
    if (!too_old) too_old = library;
  }
  if (too_old) return *too_old;
  fail<DeviceError>(
      "NVRTC was not found: expected {} of 12.4 or later on the library path, under CUDA_HOME or "
      "in /usr/local/cuda; install it, or set MOEFUSE_NVRTC to the file",
      driver_is_for_cuda_12() ? "for this CUDA 12 driver a libnvrtc.so.12"
                              : "libnvrtc.so.13, or a libnvrtc.so.12");
}

std::vector<const char*> flags_for(int major, int minor) {
  std::vector<const char*> flags = {
      "--std=c++20", "--device-as-default-execution-space",
      // A multiply and add that is fused in one variant and not in another would change the bits.
      "--fmad=false", "--ptxas-options=--verbose", "--ptxas-options=--warn-on-spills",
      // A file in the working directory is no part of the cache key, so it must not be included.
      "--no-source-include",
      // The limit is the whole process's, and has no effect on the threads that compile.
      "--modify-stack-limit=false"};
  // From 12.9 NVRTC has a cache of its own, where a hit skips ptxas and so loses its log.
  if (std::pair(major, minor) >= std::pair(12, 9)) flags.push_back("--no-cache");
  return flags;
}

Nvrtc load() {
  static const auto& library = *new SharedLibrary(find_library());
  Nvrtc loaded{.functions = {library}, .file = library.file_of("nvrtcVersion")};
  loaded.functions.version(&loaded.major, &loaded.minor);
  if (std::pair(loaded.major, loaded.minor) < kOldestRelease) {
    fail<DeviceError>(
        "{}: expected NVRTC 12.4 or later, got {}.{}, whose kernels would be slow; install a later "
        "one, and set MOEFUSE_NVRTC to its file",
        loaded.file.string(), loaded.major, loaded.minor);
  }
  // NVRTC opens its builtins by name alone, which finds a copy outside the library path only if
  // that copy is loaded already.
  const SharedLibrary builtins(loaded.file.parent_path() / fmt::format("libnvrtc-builtins.so.{}.{}",
                                                                       loaded.major, loaded.minor));
  loaded.flags = flags_for(loaded.major, loaded.minor);
  // NVRTC does not report its patch release. The file's size stands in for it.
  std::error_code ignored;
  loaded.identity = fmt::format("NVRTC {}.{} ({} bytes) {}", loaded.major, loaded.minor,
                                fs::file_size(loaded.file, ignored), fmt::join(loaded.flags, " "));
  return loaded;
}

std::string log_of(const rtc::Functions& functions, rtc::Handle program) {
  std::size_t size = 0;
  functions.get_log_size(program, &size);
  std::vector<char> text(size + 1);
  functions.get_log(program, text.data());
  return text.data();
}

}  // namespace

void rtc::fail_call(std::string_view symbol, int status) {
  fail<DeviceError>("{} failed with NVRTC error {}", symbol, status);
}

const Nvrtc& nvrtc() {
  static const auto& loaded = *new Nvrtc(load());
  return loaded;
}

Binary Nvrtc::build(const Program& program, std::span<const Header> headers) const {
  std::vector<const char*> names;
  std::vector<const char*> texts;
  for (const Header& header : headers) {
    names.push_back(header.name);
    texts.push_back(header.text);
  }
  rtc::Handle handle = nullptr;
  functions.create_program(&handle, program.source.c_str(), (program.name + ".cu").c_str(),
                           static_cast<int>(headers.size()), texts.data(), names.data());
  const std::unique_ptr<rtc::Handle, int (*)(rtc::Handle*)> owner(
      &handle, functions.destroy_program.unchecked);

  const std::string architecture = fmt::format("--gpu-architecture={}", program.architecture);
  std::vector<const char*> all = flags;
  all.push_back(architecture.c_str());
  const int status =
      functions.compile_program.unchecked(handle, static_cast<int>(all.size()), all.data());
  Binary binary{.cubin = {}, .log = log_of(functions, handle)};
  if (status != 0) {
    fail<DeviceError>("NVRTC {}.{} could not compile the {} kernel (error {}):\n{}", major, minor,
                      program.name, status, binary.log);
  }
  std::size_t size = 0;
  const bool is_ptx = program.architecture.starts_with("compute");
  is_ptx ? functions.get_ptx_size(handle, &size) : functions.get_cubin_size(handle, &size);
  binary.cubin.resize(size);
  char* const image = binary.cubin.data();
  is_ptx ? functions.get_ptx(handle, image) : functions.get_cubin(handle, image);
  return binary;
}

}  // namespace moefuse::cuda
