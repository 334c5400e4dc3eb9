// `__call__` of Layer and Experts. Decoding calls it for every layer and token, and Python's part
// would cost as much as the launch. So a call with nothing but PyTorch's tensors goes from the
// interpreter straight to the library, and any other to the method in _layer.py.
//
// References are dropped by hand. CPython may end a daemon thread by unwinding it as it asks for
// the GIL, and a destructor would then touch objects without it.
#include <tvm/ffi/c_api.h>
#include <tvm/ffi/extra/c_env_api.h>

#include <array>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <optional>
#include <span>

#include "pytorch/pytorch.h"

namespace moefuse::python {
namespace {

// x, ids, weights and out.
constexpr int kMaxTensors = 4;

struct Shortcut {
  PyTorch torch;
  // `native.raise_pending`.
  PyObject* raise_pending;
  PyObject* state_name = PyUnicode_InternFromString("_shortcut");
  PyObject* method_name = PyUnicode_InternFromString("_call_in_python");
  PyObject* out_name = PyUnicode_InternFromString("out");
};

// Set while the package is imported. A method has no room for data of its own.
const Shortcut* shortcut = nullptr;

// The inputs, and then `out` or null.
using Tensors = std::array<PyObject*, kMaxTensors>;

// Empty unless the arguments are `(*inputs, out=None)`, all PyTorch's, and none wants a gradient.
std::optional<Tensors> read_tensors(int inputs, PyObject* positional, PyObject* keywords) {
  const std::ptrdiff_t given = PyTuple_Size(positional);
  if (given != inputs && given != inputs + 1) return std::nullopt;
  Tensors tensors{};
  for (int i = 0; i < given; ++i) tensors[i] = PyTuple_GetItem(positional, i);

  PyObject*& out = tensors[inputs];
  if (const std::ptrdiff_t named = keywords == nullptr ? 0 : PyDict_Size(keywords); named > 0) {
    if (named > 1 || out != nullptr) return std::nullopt;
    out = PyDict_GetItem(keywords, shortcut->out_name);
    if (out == nullptr) return std::nullopt;
  }
  if (out != nullptr && Py_IsNone(out) != 0) out = nullptr;
  for (PyObject* tensor : tensors) {
    if (tensor == nullptr) continue;
    if (!shortcut->torch.is_tensor(tensor) || shortcut->torch.requires_grad(tensor))
      return std::nullopt;
  }
  return tensors;
}

// `state` has the function's handle, its owner, and then each weight and its address. Null if the
// call needs Python, as it does once a weight's storage has moved.
TVMFFIObjectHandle function_of(PyObject* state) {
  for (std::ptrdiff_t i = 2; i < PyTuple_Size(state); i += 2) {
    if (!shortcut->torch.lies_at(PyTuple_GetItem(state, i), PyTuple_GetItem(state, i + 1)))
      return nullptr;
  }
  return PyLong_AsVoidPtr(PyTuple_GetItem(state, 0));
}

// As tvm-ffi would: with `stream` current, and without the GIL. Returns its status.
int invoke(TVMFFIObjectHandle function, std::span<DLTensor> views, void* stream) {
  std::array<TVMFFIAny, kMaxTensors> values{};
  for (std::size_t i = 0; i < views.size(); ++i) {
    values[i].type_index = kTVMFFIDLTensorPtr;
    values[i].v_ptr = &views[i];
  }
  const auto [kind, index] = views[0].device;
  const bool has_stream = kind == kDLCUDA;
  void* previous = nullptr;
  if (has_stream && TVMFFIEnvSetStream(kind, index, stream, &previous) != 0) return -1;

  TVMFFIAny none{};
  PyThreadState* const state = PyEval_SaveThread();
  const int status =
      TVMFFIFunctionCall(function, values.data(), static_cast<int>(views.size()), &none);
  PyEval_RestoreThread(state);
  return has_stream && TVMFFIEnvSetStream(kind, index, previous, nullptr) != 0 ? -1 : status;
}

// Whether PyTorch could export them all, and name their stream.
bool read_inputs(std::span<PyObject* const> inputs, std::span<DLTensor> views, void*& stream) {
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    if (!shortcut->torch.read(inputs[i], views[i])) return false;
  }
  const DLDevice device = views[0].device;
  return device.device_type != kDLCUDA || shortcut->torch.read_stream(device, stream);
}

// Python meets the same fault, if there was one, and names the argument.
PyObject* call_in_python(PyObject* self, PyObject* positional, PyObject* keywords) {
  PyErr_Clear();
  PyObject* const method = PyObject_GetAttr(self, shortcut->method_name);
  PyObject* const out = method == nullptr ? nullptr : PyObject_Call(method, positional, keywords);
  Py_DecRef(method);
  return out;
}

template <int kInputs>
PyObject* call_with(PyObject* state, PyObject* self, PyObject* positional, PyObject* keywords) {
  std::optional<Tensors> tensors;
  if (!shortcut->torch.is_observed()) tensors = read_tensors(kInputs, positional, keywords);
  TVMFFIObjectHandle function = tensors ? function_of(state) : nullptr;
  std::array<DLTensor, kInputs + 1> views{};
  void* stream = nullptr;
  if (function == nullptr || !read_inputs(std::span(*tensors).first(kInputs), views, stream)) {
    return call_in_python(self, positional, keywords);
  }

  PyObject* out = std::get<kInputs>(*tensors);
  if (out != nullptr && !shortcut->torch.note_write(out)) return nullptr;
  Py_IncRef(out);
  if (out == nullptr) out = shortcut->torch.empty_like(tensors->front(), views.front());
  if (out == nullptr) return nullptr;

  // Under a mode, `empty_like` may have given anything.
  const bool is_read = shortcut->torch.is_tensor(out) && shortcut->torch.read(out, views.back());
  if (is_read && invoke(function, views, stream) == 0) return out;
  Py_DecRef(out);
  return is_read ? PyObject_CallNoArgs(shortcut->raise_pending)
                 : call_in_python(self, positional, keywords);
}

// The state is held throughout, since another thread may replace it.
template <int kInputs>
PyObject* call_directly(PyObject* self, PyObject* positional, PyObject* keywords) {
  PyObject* const state = PyObject_GetAttr(self, shortcut->state_name);
  PyObject* const out =
      state == nullptr ? nullptr : call_with<kInputs>(state, self, positional, keywords);
  Py_DecRef(state);
  return out;
}

}  // namespace

// These two are for ctypes, which holds the GIL. What they make lasts as long as the process.
extern "C" TVM_FFI_DLL_EXPORT bool moefuse_prepare_shortcut(PyObject* parts) {
  shortcut = new Shortcut{PyTorch(parts), PyDict_GetItemString(parts, "raise_pending")};
  return shortcut->torch.is_usable();
}

extern "C" TVM_FFI_DLL_EXPORT PyObject* moefuse_make_shortcut(PyObject* type, bool takes_choice,
                                                              const char* doc) {
  const auto method = takes_choice ? call_directly<3> : call_directly<1>;
  return PyDescr_NewMethod(
      type, new PyMethodDef{"__call__", method, kTakesTupleAndDictionary, strdup(doc)});
}

// A tvm-ffi function that fails with the error which is already set, so that tvm-ffi raises it.
extern "C" TVM_FFI_DLL_EXPORT int __tvm_ffi_raise_pending(void* /*self*/,
                                                          const TVMFFIAny* /*values*/,
                                                          std::int32_t /*count*/,
                                                          TVMFFIAny* /*result*/) {
  return -1;
}

}  // namespace moefuse::python
