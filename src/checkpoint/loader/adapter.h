#pragma once

#include <filesystem>

namespace moefuse::checkpoint {

// Transformers applies a PEFT adapter that lies beside a model, and this loader does not. So one
// that may change the layer's MoE block is refused.
void require_no_adapter(const std::filesystem::path& folder, int layer);

}  // namespace moefuse::checkpoint
