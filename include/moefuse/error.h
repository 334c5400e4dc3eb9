#pragma once

#include <stdexcept>

namespace moefuse {

/// A shape, dtype, device or option that is wrong or not implemented. `ValueError` in Python.
class ArgumentError : public std::invalid_argument {
 public:
  using std::invalid_argument::invalid_argument;
};

/// A file that is missing, cut short or malformed. `OSError` in Python.
class FileError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// A missing or failing GPU, driver or compiler. `RuntimeError` in Python.
class DeviceError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

}  // namespace moefuse
