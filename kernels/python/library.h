// The way from the extension into libnormopt.so.
#pragma once

#include <Python.h>

#include "runtime/internals.h"

namespace normopt {

inline const runtime::Internals* library;

// Of the module that a function was called on.
inline const Kernels& kernels_of(PyObject* build) { return **static_cast<const Kernels**>(PyModule_GetState(build)); }

}  // namespace normopt
