#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <filesystem>
#include <string>
#include <string_view>

namespace moefuse::cuda {

// A library that is loaded at run time and never unloaded, so its functions outlive every object.
class SharedLibrary {
 public:
  // `file` is a path, or a name for the dynamic loader to look up.
  explicit SharedLibrary(const std::string& file);

  bool is_loaded() const { return handle_ != nullptr; }
  // The loader's words, if it failed.
  const std::string& error() const { return error_; }
  // Throws `DeviceError` if there is no such symbol.
  void* find(const char* symbol) const;
  // The file that the loader took `symbol` from.
  std::filesystem::path file_of(const char* symbol) const;

 private:
  std::string file_;
  void* handle_;
  std::string error_;
};

// A string literal as a template argument.
template <std::size_t kSize>
struct Symbol {
  // NOLINTNEXTLINE(google-explicit-constructor): binds to the literal.
  constexpr Symbol(const char (&literal)[kSize]) { std::copy_n(literal, kSize, text.begin()); }
  std::array<char, kSize> text{};
};

// A C function that returns 0 for success. Calling it hands any other status to `kFail`.
template <void (*kFail)(std::string_view symbol, int status), Symbol kSymbol, typename... Args>
struct Imported {
  static constexpr std::string_view kName = kSymbol.text.data();

  explicit Imported(const SharedLibrary& library)
      : unchecked(reinterpret_cast<int (*)(Args...)>(library.find(kSymbol.text.data()))) {}

  void operator()(Args... args) const {
    if (const int status = unchecked(args...); status != 0) kFail(kName, status);
  }

  int (*unchecked)(Args...);
};

}  // namespace moefuse::cuda
