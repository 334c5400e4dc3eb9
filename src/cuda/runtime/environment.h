#pragma once

#include <cstdlib>
#include <filesystem>

namespace moefuse::cuda {

// Empty when the variable is unset or empty.
inline std::filesystem::path path_from_environment(const char* variable) {
  const char* const value = std::getenv(variable);
  return value == nullptr ? "" : value;
}

}  // namespace moefuse::cuda
