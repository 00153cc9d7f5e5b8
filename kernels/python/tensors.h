// Python functions that decide whether a kernel may be handed a tensor's memory, and describe it.
// Each raises the `Unsupported` exception given to `recognize` where it may not.
#pragma once

#include <Python.h>

#include <cstddef>

namespace normopt {

// recognize(Tensor, Parameter, to_dlpack, Unsupported), once, before any of the others.
PyObject* recognize(PyObject*, PyObject* const* args, Py_ssize_t count);

// Raises it.
std::nullptr_t refuse(const char* reason);

// plain(tensor) -> (address, dtype), for any strides.
PyObject* plain(PyObject*, PyObject* tensor);

// dense(tensor) -> (address, dtype, shape, elements, channels_last). A tensor that fits both layouts is contiguous.
PyObject* dense(PyObject*, PyObject* tensor);

// per_channel(input dtype, channels, *vectors) -> (their dtype, *addresses), where the address of None is 0.
PyObject* per_channel(PyObject*, PyObject* const* args, Py_ssize_t count);

// allocate((*sizes, *strides)) -> a DLPack capsule of a new, dense float32 tensor in reusable memory.
PyObject* allocate(PyObject*, PyObject* layout);

}  // namespace normopt
