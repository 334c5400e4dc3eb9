// Any checkpoint loads, or is refused with one of the library's errors.
//
// An input is up to five texts with form feeds between them: config.json, a safetensors header, an
// index, with which the tensors lie in the shard "a", hf_quant_config.json, and bytes that the
// tensors repeat in place of zeros.
#include <fmt/core.h>
#include <unistd.h>

#include <bit>
#include <fstream>

#include "checkpoint/files/store.h"
#include "checkpoint/loader/checkpoint.h"
#include "moefuse/moefuse.h"

namespace moefuse::checkpoint {
namespace {

namespace fs = std::filesystem;

constexpr std::size_t kDataBytes = 1 << 16;

struct Folder {
  fs::path path = fs::temp_directory_path() / fmt::format("moefuse-fuzz-{}", getpid());
  ~Folder() { fs::remove_all(path); }
};

std::string_view next_text(std::string_view& input) {
  const std::string_view text = input.substr(0, input.find('\f'));
  input.remove_prefix(std::min(input.size(), text.size() + 1));
  return text;
}

void write_shard(const fs::path& path, std::string_view header, std::string_view pattern) {
  // Other text is the whole file, so that its length field is fuzzed too.
  if (!header.starts_with('{')) {
    std::ofstream(path, std::ios::binary) << header;
    return;
  }
  const auto length = std::bit_cast<std::array<char, 8>, std::uint64_t>(header.size());
  std::string data;
  while (!pattern.empty() && data.size() < kDataBytes) data += pattern;
  std::ofstream(path, std::ios::binary).write(length.data(), length.size()) << header << data;
  fs::resize_file(path, length.size() + header.size() + kDataBytes);
}

void try_checkpoint(std::string_view input) {
  static const Folder folder;
  fs::remove_all(folder.path);
  fs::create_directory(folder.path);
  std::ofstream(folder.path / "config.json", std::ios::binary) << next_text(input);
  const std::string_view header = next_text(input);
  const std::string_view index = next_text(input);
  const std::string_view modelopt = next_text(input);
  write_shard(folder.path / (index.empty() ? kSingleFile : "a"), header, input);
  if (!index.empty()) std::ofstream(folder.path / kIndexFile, std::ios::binary) << index;
  if (!modelopt.empty()) std::ofstream(folder.path / kModelOptFile, std::ios::binary) << modelopt;
  try {
    files_for_layer(folder.path, std::nullopt);
    inspect_layer(folder.path, std::nullopt);
  } catch (const FileError&) {
    return;
  } catch (const ArgumentError&) {
    return;
  }
  // Inspecting makes every check, so this must not throw.
  Layer::from_pretrained(folder.path);
}

}  // namespace
}  // namespace moefuse::checkpoint

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  moefuse::checkpoint::try_checkpoint({reinterpret_cast<const char*>(data), size});
  return 0;
}
