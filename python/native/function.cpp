#include "function.h"

#include <exception>
#include <new>
#include <stdexcept>
#include <string>

#include "moefuse/error.h"

namespace moefuse::python {

void check(int status) {
  if (status == 0) return;
  TVMFFIObjectHandle error = nullptr;
  TVMFFIErrorMoveFromRaised(&error);
  const TVMFFIByteArray text = TVMFFIErrorGetCellPtr(error)->message;
  const std::string message(text.data, text.size);
  TVMFFIObjectDecRef(error);
  throw std::runtime_error(message);
}

TVMFFIAny make_integer(std::int64_t value) {
  TVMFFIAny any{};
  any.type_index = kTVMFFIInt;
  any.v_int64 = value;
  return any;
}

TVMFFIAny make_text(std::string_view text) {
  const TVMFFIByteArray bytes{text.data(), text.size()};
  TVMFFIAny any{};
  check(TVMFFIStringFromByteArray(&bytes, &any));
  return any;
}

TVMFFIAny make_object(TVMFFIObjectHandle object) {
  TVMFFIAny any{};
  any.type_index = TVMFFIObjectGetTypeIndex(object);
  any.v_ptr = object;
  return any;
}

int raise_in_python() noexcept {
  try {
    throw;
  } catch (const ArgumentError& error) {
    TVMFFIErrorSetRaisedFromCStr("ValueError", error.what());
  } catch (const FileError& error) {
    TVMFFIErrorSetRaisedFromCStr("OSError", error.what());
  } catch (const std::bad_alloc&) {
    TVMFFIErrorSetRaisedFromCStr("MemoryError", "out of host memory");
  } catch (const std::exception& error) {
    TVMFFIErrorSetRaisedFromCStr("RuntimeError", error.what());
  }
  return -1;
}

}  // namespace moefuse::python
