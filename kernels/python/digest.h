#pragma once

#include <Python.h>

namespace normopt {

// digest(objects, spans, count) -> a number that changes when their contents do. See normopt/graph/watch.py.
PyObject* digest(PyObject*, PyObject* const* args, Py_ssize_t count);

}  // namespace normopt
