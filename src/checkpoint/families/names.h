// How the tensors of an MoE block are named and stored.
#pragma once

#include <cstdint>
#include <string_view>

namespace moefuse::checkpoint {

// Names are inside the block. One that starts with this is beside it, in the decoder layer.
inline constexpr std::string_view kBeside = "../";

// Matrices are [out, in]. module.h has the names that quantised ones derive from these.
struct ExpertNames {
  enum class Storage : std::uint8_t {
    // Matrices for each expert. "{}" in a name stands for the expert's number.
    kApart,
    // One tensor for each name, with the experts along its first axis.
    kStacked,
  };

  Storage storage = Storage::kApart;
  // Without `up`, this holds all of the first projection: gate and up rows, or ungated up rows.
  std::string_view gate = {};
  std::string_view up = {};
  std::string_view down = {};
  bool has_biases = false;
  // As published, the matrices are [in, out].
  bool transposed = false;
  bool interleaved = false;
};

// The modules of a block whose routed experts have a width of their own. They stay with the caller:
// `up(norm(routed(down(x)))) + shared(x)`.
struct LatentNames {
  std::string_view down = {};
  std::string_view norm = {};
  std::string_view up = {};
  std::string_view shared = {};
};

// An empty name is a part that the family lacks.
struct Layout {
  // The block's name inside a decoder layer, if it is a module.
  std::string_view block = "mlp";
  std::string_view router = "gate.weight";
  // [H]. The router's input is multiplied by this and by 1 / sqrt(H).
  std::string_view router_gain = {};
  std::string_view logit_bias = {};
  std::string_view selection_bias = {};
  // A second selection bias, for image tokens. A text-only checkpoint may lack it.
  std::string_view image_bias = {};
  std::string_view table = {};
  std::string_view expert_scale = {};
  ExpertNames experts = {};
  ExpertNames shared = {};
  std::string_view shared_gate = {};
  LatentNames latent = {};
};

}  // namespace moefuse::checkpoint
