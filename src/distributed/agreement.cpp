// Ranks compare their specs as text, a line for each field.
#include <fmt/format.h>

#include <atomic>
#include <cstring>
#include <sstream>
#include <string>

#include "core/fail.h"
#include "core/fields.h"
#include "distributed/shard.h"
#include "distributed/wire.h"

namespace moefuse {
namespace {

constexpr std::size_t kMostWords = 1024;

std::string text_of(const auto& value) {
  if constexpr (requires { moefuse::to_string(value); })
    return to_string(value);
  else
    return fmt::format("{}", value);
}

std::string text_of(std::nullopt_t /*absent*/) { return "none"; }

std::string text_of(const Tensor& tensor) {
  return fmt::format("{} {} on {}", to_string(tensor.dtype), to_string(tensor.shape),
                     tensor.device.kind == DeviceKind::kCpu ? "cpu" : "cuda");
}

std::string description_of(LayerSpec shard, std::string_view settings) {
  // Ranks hold different numbers of experts.
  for_each_tensor(shard.experts, [](const std::string&, Tensor& tensor) { tensor.shape[0] = 1; });
  std::string text;
  for_each_value(shard, [&](const std::string& name, const auto& value) {
    text += fmt::format("{}: {}\n", name, text_of(value));
  });
  return text + fmt::format("settings: {}\n", settings);
}

}  // namespace

std::int32_t distributed::agree(const LayerSpec& shard, std::string_view settings,
                                Collectives& collectives, Stream stream) {
  static std::atomic<std::uint32_t> layers_so_far = 0;
  const std::string text = description_of(shard, settings);
  std::vector<std::int32_t> words(kMostWords);
  if (text.size() >= (kMostWords - 1) * sizeof(words[0])) {
    fail("settings: expected a few words, got {} characters", settings.size());
  }
  std::memcpy(words.data(), text.data(), text.size());
  words.back() = static_cast<std::int32_t>(layers_so_far++ % (1U << kLayerNumberBits));
  const Wire wire(collectives, shard.experts.gate_up.device, stream);
  const std::vector<std::int32_t> all = wire.gather_from_all(words);
  wire.finish();

  for (int rank = 1; rank < wire.rank().count; ++rank) {
    std::istringstream first(reinterpret_cast<const char*>(all.data()));
    std::istringstream other(reinterpret_cast<const char*>(&all[rank * kMostWords]));
    for (std::string ours, theirs; std::getline(first, ours) && std::getline(other, theirs);) {
      if (ours == theirs) continue;
      fail("group: expected one layer on all ranks, got '{}' on rank 0 and '{}' on rank {}", ours,
           theirs, rank);
    }
  }
  return all[kMostWords - 1];
}

void require_agreement(const LayerSpec& shard, std::string_view settings, Collectives& collectives,
                       Stream stream) {
  distributed::agree(shard, settings, collectives, stream);
}

}  // namespace moefuse
