// Tells which of a config's targets cannot concern the MoE block, with no regular expressions run.
#include <algorithm>
#include <array>
#include <cctype>
#include <charconv>
#include <string>

#include "checkpoint/families/quantisation.h"

namespace moefuse::checkpoint {
namespace {

// Only what stands outside all brackets is sure to be in a name that the target matches. A "?"
// stands for the rest.
std::string outside_brackets(std::string_view target) {
  std::string text;
  int depth = 0;
  for (std::size_t i = 0; i < target.size(); ++i) {
    char letter = target[i];
    if (letter == '\\') letter = target.substr(++i).starts_with('.') ? '.' : '?';
    if (letter == '(' || letter == '[') ++depth;
    text += depth <= 0 ? letter : '?';
    if (letter == ')' || letter == ']') --depth;
  }
  return text;
}

// As in "model.layers.7.mlp". Without the letter after it, "layers.7.*" would match layer 70 too.
bool names_another_layer(std::string_view text, int layer) {
  constexpr std::string_view kList = "layers.";
  const std::size_t start = text.find(kList);
  if (start == std::string_view::npos) return false;
  int number = layer;
  const std::string_view rest(
      std::from_chars(text.data() + start + kList.size(), text.data() + text.size(), number).ptr,
      text.data() + text.size());
  return number != layer && rest.size() > 1 && rest[0] == '.' &&
         std::isalpha(static_cast<unsigned char>(rest[1])) != 0;
}

}  // namespace

bool may_match_block(std::string_view target, int layer) {
  constexpr std::array kOtherModules = {"attn",   "Attention", "embed",  "Embedding", "lm_head",
                                        "q_proj", "k_proj",    "v_proj", "o_proj",    "visual"};
  const std::string text = outside_brackets(target);
  const auto has = [&](const char* word) { return text.find(word) != std::string::npos; };
  return has("|") || !(std::ranges::any_of(kOtherModules, has) || names_another_layer(text, layer));
}

}  // namespace moefuse::checkpoint
