// PyTorch's tensors as Python objects, for callers that hold the GIL. Nothing here links to it.
#pragma once

#include <dlpack/dlpack.h>

#include <atomic>

#include "pytorch/cpython.h"

namespace moefuse::python {

// A function that fails may leave a Python exception set.
class PyTorch {
 public:
  // `parts` is the dictionary from _shortcut.py, and is kept for good.
  explicit PyTorch(PyObject* parts);

  // DLPack makes the functions that we need optional.
  bool is_usable() const;

  // A subclass is not one, because it may override anything.
  bool is_tensor(PyObject* object) const;
  // `view` borrows from the tensor.
  bool read(PyObject* tensor, DLTensor& view) const;
  bool read_stream(DLDevice device, void*& stream) const;
  // Whether it lies at `address`, which is a Python integer.
  bool lies_at(PyObject* tensor, PyObject* address) const;
  // These two say yes where they fail.
  bool requires_grad(PyObject* tensor) const;
  // Whether a tracer, a mode or forward differentiation may want to see a call.
  bool is_observed() const;
  // Tells autograd that the tensor's values change.
  bool note_write(PyObject* tensor) const;
  // A new reference, or null. `view` is the tensor's.
  PyObject* empty_like(PyObject* tensor, const DLTensor& view) const;

 private:
  struct Request;

  PyObject* strided_allocator(DLDevice device) const;
  Request* request_for(PyObject* tensor, const DLTensor& view) const;

  const DLPackExchangeAPI* exchange_;
  PyObject* tensor_type_;
  PyObject* empty_like_;
  PyObject* empty_strided_cpu_;
  PyObject* empty_strided_cuda_;
  PyObject* current_device_;
  PyObject* increment_version_;
  PyObject* observers_;
  PyObject* has_function_mode_;
  PyObject* traces_before_dispatch_;
  PyObject* requires_grad_name_ = PyUnicode_InternFromString("requires_grad");
  PyObject* dtype_name_ = PyUnicode_InternFromString("dtype");
  // A model's layers all make the same one. A call takes it out while using it, because there may
  // be no GIL.
  mutable std::atomic<Request*> last_request_ = nullptr;
};

}  // namespace moefuse::python
