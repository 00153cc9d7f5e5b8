// A list of kernel calls that is made once and run many times.
#pragma once

#include <Python.h>

#include <functional>
#include <vector>

namespace normopt {

using Program = std::vector<std::function<void()>>;

// While this is set, a kernel that Python calls adds itself to it and does not run.
inline thread_local Program* program_in_making = nullptr;

// program(((kernel, arguments), ...)) -> a capsule.
PyObject* make_program(PyObject*, PyObject* calls);

// execute(capsule, threads, seconds), where `seconds` is 0 or the address of a double for each call's duration.
PyObject* execute(PyObject*, PyObject* const* args, Py_ssize_t count);

// digest(objects, spans, count) -> a number that changes when their contents do. See normopt/graph/watch.py.
PyObject* digest(PyObject*, PyObject* const* args, Py_ssize_t count);

}  // namespace normopt
