// The part of CPython's stable ABI that the shortcut uses. Objects stay opaque, so one build serves
// every Python and needs none of its headers. The interpreter provides the symbols.
#pragma once

#include <cstddef>

extern "C" {

struct PyObject;
struct PyThreadState;

struct PyMethodDef {
  const char* ml_name;
  PyObject* (*ml_meth)(PyObject* self, PyObject* positional, PyObject* keywords);
  int ml_flags;
  const char* ml_doc;
};

// These return a new reference, or null with an exception set.
PyObject* PyDescr_NewMethod(PyObject* type, PyMethodDef* definition);
PyObject* PyLong_FromLongLong(long long value);
PyObject* PyObject_Call(PyObject* function, PyObject* positional, PyObject* keywords);
PyObject* PyObject_CallFunctionObjArgs(PyObject* function, ...);
PyObject* PyObject_CallNoArgs(PyObject* function);
PyObject* PyObject_GetAttr(PyObject* object, PyObject* name);
PyObject* PyObject_Type(PyObject* object);
PyObject* PyTuple_New(std::ptrdiff_t size);
PyObject* PyTuple_Pack(std::ptrdiff_t size, ...);
PyObject* PyUnicode_InternFromString(const char* text);

// These lend a reference.
PyObject* PyDict_GetItem(PyObject* dictionary, PyObject* key);
PyObject* PyDict_GetItemString(PyObject* dictionary, const char* key);
PyObject* PyTuple_GetItem(PyObject* tuple, std::ptrdiff_t index);

// It takes over the reference to `item`.
int PyTuple_SetItem(PyObject* tuple, std::ptrdiff_t index, PyObject* item);

std::ptrdiff_t PyDict_Size(PyObject* dictionary);
std::ptrdiff_t PyTuple_Size(PyObject* tuple);
void* PyCapsule_GetPointer(PyObject* capsule, const char* name);
long PyLong_AsLong(PyObject* integer);
void* PyLong_AsVoidPtr(PyObject* integer);
int Py_IsNone(PyObject* object);
int Py_IsFalse(PyObject* object);

// Both ignore null.
void Py_IncRef(PyObject* object);
void Py_DecRef(PyObject* object);

void PyErr_Clear();
PyThreadState* PyEval_SaveThread();
void PyEval_RestoreThread(PyThreadState* state);
}

namespace moefuse::python {

// METH_VARARGS | METH_KEYWORDS
inline constexpr int kTakesTupleAndDictionary = 0x1 | 0x2;

}  // namespace moefuse::python
