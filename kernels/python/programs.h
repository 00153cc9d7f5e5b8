// The runtime as Python functions on capsules. normopt_runtime/program.py wraps them in classes.
#pragma once

#include <Python.h>

namespace normopt {

extern PyMethodDef program_methods[];

}  // namespace normopt
