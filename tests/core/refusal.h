#pragma once

#include <string>

#include "moefuse/error.h"

namespace moefuse {

inline const std::string kAccepted = "(accepted)";

// The message of the `Error` that `action` throws, or `kAccepted`.
template <typename Error = ArgumentError, typename Action>
std::string refusal(Action action) {
  try {
    action();
  } catch (const Error& error) {
    return error.what();
  }
  return kAccepted;
}

}  // namespace moefuse
