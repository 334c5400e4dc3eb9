#pragma once

#include <fmt/core.h>

#include <utility>

#include "moefuse/error.h"

namespace moefuse {

// Messages name the argument or file, what was expected and what was received.
template <typename Error = ArgumentError, typename... Args>
[[noreturn]] void fail(fmt::format_string<Args...> format, Args&&... args) {
  throw Error(fmt::format(format, std::forward<Args>(args)...));
}

}  // namespace moefuse
