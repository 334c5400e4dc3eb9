#include "pytorch/pytorch.h"

#include <algorithm>
#include <cstddef>
#include <new>
#include <span>

#include "moefuse/tensor.h"

namespace moefuse::python {
namespace {

PyObject* tuple_of(const Dims& values) {
  PyObject* const tuple = PyTuple_New(values.rank());
  for (int i = 0; tuple != nullptr && i < values.rank(); ++i) {
    PyObject* const value = PyLong_FromLongLong(values[i]);
    if (value == nullptr) {
      Py_DecRef(tuple);
      return nullptr;
    }
    PyTuple_SetItem(tuple, i, value);
  }
  return tuple;
}

// Drops `answer`, which is null after a failure.
bool is_false(PyObject* answer) {
  const bool result = answer != nullptr && Py_IsFalse(answer) != 0;
  Py_DecRef(answer);
  return result;
}

Dims packed_strides(const Dims& shape) {
  Dims strides = shape;
  std::int64_t stride = 1;
  for (int axis = shape.rank() - 1; axis >= 0; --axis) {
    strides[axis] = stride;
    stride *= std::max<std::int64_t>(shape[axis], 1);
  }
  return strides;
}

}  // namespace

// What a strided allocator is given for tensors of one shape and dtype.
struct PyTorch::Request {
  Dims shape;
  DLDataType dtype;
  PyObject* arguments;

  bool suits(const DLTensor& view) const {
    return dtype.code == view.dtype.code && dtype.bits == view.dtype.bits &&
           std::equal(shape.begin(), shape.end(), view.shape, view.shape + view.ndim);
  }

  // Ignores null.
  static void drop(Request* request) {
    if (request == nullptr) return;
    Py_DecRef(request->arguments);
    delete request;
  }
};

PyTorch::PyTorch(PyObject* parts)
    : exchange_(static_cast<const DLPackExchangeAPI*>(
          PyCapsule_GetPointer(PyDict_GetItemString(parts, "exchange"), "dlpack_exchange_api"))),
      tensor_type_(PyDict_GetItemString(parts, "tensor_type")),
      empty_like_(PyDict_GetItemString(parts, "empty_like")),
      empty_strided_cpu_(PyDict_GetItemString(parts, "empty_strided_cpu")),
      empty_strided_cuda_(PyDict_GetItemString(parts, "empty_strided_cuda")),
      current_device_(PyDict_GetItemString(parts, "current_device")),
      increment_version_(PyDict_GetItemString(parts, "increment_version")),
      observers_(PyDict_GetItemString(parts, "observers")),
      has_function_mode_(PyDict_GetItemString(parts, "has_function_mode")),
      traces_before_dispatch_(PyDict_GetItemString(parts, "traces_before_dispatch")) {
  Py_IncRef(parts);
}

bool PyTorch::is_usable() const {
  return exchange_ != nullptr && exchange_->header.version.major == DLPACK_MAJOR_VERSION &&
         exchange_->dltensor_from_py_object_no_sync != nullptr && increment_version_ != nullptr;
}

bool PyTorch::is_tensor(PyObject* object) const {
  PyObject* const type = PyObject_Type(object);
  Py_DecRef(type);
  return type == tensor_type_;
}

bool PyTorch::read(PyObject* tensor, DLTensor& view) const {
  return exchange_->dltensor_from_py_object_no_sync(tensor, &view) == 0;
}

bool PyTorch::read_stream(DLDevice device, void*& stream) const {
  return exchange_->current_work_stream(device.device_type, device.device_id, &stream) == 0;
}

bool PyTorch::lies_at(PyObject* tensor, PyObject* address) const {
  DLTensor view;
  return read(tensor, view) &&
         static_cast<std::byte*>(view.data) + view.byte_offset == PyLong_AsVoidPtr(address);
}

bool PyTorch::requires_grad(PyObject* tensor) const {
  return !is_false(PyObject_GetAttr(tensor, requires_grad_name_));
}

// The usual answers are False and small integers, of which CPython has one each.
bool PyTorch::is_observed() const {
  for (std::ptrdiff_t i = 0; i < PyTuple_Size(observers_); i += 2) {
    PyObject* const answer = PyObject_CallNoArgs(PyTuple_GetItem(observers_, i));
    const bool is_usual = answer == PyTuple_GetItem(observers_, i + 1);
    Py_DecRef(answer);
    if (!is_usual) return true;
  }
  return !is_false(PyObject_CallNoArgs(has_function_mode_)) &&
         !is_false(PyObject_CallNoArgs(traces_before_dispatch_));
}

bool PyTorch::note_write(PyObject* tensor) const {
  PyObject* const tensors = PyTuple_Pack(1, tensor);
  PyObject* const none = tensors == nullptr
                             ? nullptr
                             : PyObject_CallFunctionObjArgs(increment_version_, tensors, nullptr);
  Py_DecRef(tensors);
  Py_DecRef(none);
  return none != nullptr;
}

// Null if there is none. The one for CUDA takes no device, and uses the current one.
PyObject* PyTorch::strided_allocator(DLDevice device) const {
  if (device.device_type == kDLCPU) return empty_strided_cpu_;
  if (device.device_type != kDLCUDA || current_device_ == nullptr) return nullptr;
  PyObject* const current = PyObject_CallNoArgs(current_device_);
  const bool is_current = current != nullptr && PyLong_AsLong(current) == device.device_id;
  Py_DecRef(current);
  return is_current ? empty_strided_cuda_ : nullptr;
}

// The caller owns it. Null if there is no memory.
PyTorch::Request* PyTorch::request_for(PyObject* tensor, const DLTensor& view) const {
  Request* const last = last_request_.exchange(nullptr);
  if (last != nullptr && last->suits(view)) return last;
  Request::drop(last);

  const Dims shape(std::span(view.shape, static_cast<std::size_t>(view.ndim)));
  PyObject* const sizes = tuple_of(shape);
  PyObject* const strides = sizes == nullptr ? nullptr : tuple_of(packed_strides(shape));
  PyObject* const dtype = strides == nullptr ? nullptr : PyObject_GetAttr(tensor, dtype_name_);
  PyObject* const arguments = dtype == nullptr ? nullptr : PyTuple_Pack(3, sizes, strides, dtype);
  for (PyObject* argument : {sizes, strides, dtype}) Py_DecRef(argument);
  if (arguments == nullptr) return nullptr;
  auto* const request = new (std::nothrow) Request{shape, view.dtype, arguments};
  if (request == nullptr) Py_DecRef(arguments);
  return request;
}

PyObject* PyTorch::empty_like(PyObject* tensor, const DLTensor& view) const {
  PyObject* const allocator =
      view.ndim <= Dims::kMaxRank ? strided_allocator(view.device) : nullptr;
  Request* const request = allocator == nullptr ? nullptr : request_for(tensor, view);
  if (request == nullptr) {
    PyErr_Clear();
    return PyObject_CallFunctionObjArgs(empty_like_, tensor, nullptr);
  }
  PyObject* const empty = PyObject_Call(allocator, request->arguments, nullptr);
  Request::drop(last_request_.exchange(request));
  return empty;
}

}  // namespace moefuse::python
