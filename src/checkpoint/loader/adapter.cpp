#include "checkpoint/loader/adapter.h"

#include <algorithm>
#include <array>

#include "checkpoint/files/config.h"
#include "checkpoint/files/file.h"
#include "checkpoint/files/safetensors.h"

namespace moefuse::checkpoint {
namespace {

// Takes a tensor's whole name, or the end of a module's.
bool is_in_attention(std::string_view name) {
  constexpr std::array kProjections = {"q_proj", "k_proj", "v_proj", "o_proj", "qkv_proj"};
  return name.find("attn") != std::string_view::npos ||
         std::ranges::find(kProjections, name) != kProjections.end();
}

std::optional<std::string> tensor_in_block(const std::filesystem::path& file, int layer) {
  const std::string number = fmt::format(".{}.", layer);
  for (const auto& [name, tensor] : read_safetensors_header(file)) {
    const std::size_t first_number = name.find_first_of("0123456789");
    if (first_number == std::string::npos || name.find(number) != first_number - 1) continue;
    if (!is_in_attention(name)) return name;
  }
  return std::nullopt;
}

// For weights in a pickle, which is never opened. A pattern in place of a list may match anything.
bool targets_only_attention(const Config& config) {
  if (config.says("bias", "all") || !config.length("target_modules")) return false;
  constexpr std::array kLists = {"target_modules", "target_parameters", "modules_to_save"};
  return std::ranges::all_of(kLists, [&](std::string_view key) {
    return std::ranges::all_of(config.option<std::vector<std::string>>(key, {}), is_in_attention);
  });
}

}  // namespace

void require_no_adapter(const std::filesystem::path& folder, int layer) {
  const auto config = folder / "adapter_config.json";
  if (!is_present(config)) return;
  constexpr std::string_view kExpected = "expected an adapter that is merged into the model";
  const auto tensors = folder / "adapter_model.safetensors";
  const auto pickle = folder / "adapter_model.bin";
  if (is_present(tensors)) {
    if (const auto name = tensor_in_block(tensors, layer)) {
      fail_in<ArgumentError>(tensors, "{}, got {}", kExpected, *name);
    }
  } else if (is_present(pickle) && !targets_only_attention(Config(config))) {
    fail_in<ArgumentError>(pickle, "{}, got one whose config does not confine it to attention",
                           kExpected);
  }
}

}  // namespace moefuse::checkpoint
