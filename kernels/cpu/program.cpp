#include "program.h"

#include <chrono>
#include <memory>

#include "narrow_kernels.h"
#include "parallel.h"
#include "tensors.h"

namespace normopt {
namespace {

constexpr const char* kName = "normopt.program";

constexpr const char* kNoMemory = "";

// Returns why it stopped, if it did. Unless a kernel declines, allocation is the only thing in it that throws.
const char* run(const Program& program, double* seconds) try {
    for (const auto& call : program) {
        const auto start = seconds ? std::chrono::steady_clock::now() : std::chrono::steady_clock::time_point{};
        call();
        if (seconds) *seconds++ = std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
    }
    return nullptr;
} catch (const Declined& declined) {
    return declined.reason;
} catch (const std::exception&) {
    return kNoMemory;
}

void destroy(PyObject* capsule) { delete static_cast<Program*>(PyCapsule_GetPointer(capsule, kName)); }

}  // namespace

PyObject* make_program(PyObject*, PyObject* calls) {
    auto program = std::make_unique<Program>();
    program_in_making = program.get();
    for (Py_ssize_t i = 0; i < PyTuple_Size(calls) && !PyErr_Occurred(); ++i) {
        PyObject *kernel, *arguments;
        if (PyArg_ParseTuple(PyTuple_GetItem(calls, i), "OO", &kernel, &arguments)) {
            Py_XDECREF(PyObject_CallObject(kernel, arguments));
        }
    }
    program_in_making = nullptr;
    PyObject* capsule = PyErr_Occurred() ? nullptr : PyCapsule_New(program.get(), kName, destroy);
    if (capsule) program.release();
    return capsule;
}

PyObject* execute(PyObject*, PyObject* const* args, Py_ssize_t count) {
    if (count != 3) return PyErr_Format(PyExc_TypeError, "expected 3 arguments, got %zd", count);
    const auto* program = static_cast<Program*>(PyCapsule_GetPointer(args[0], kName));
    const int threads = PyLong_AsLong(args[1]);
    auto* seconds = static_cast<double*>(PyLong_AsVoidPtr(args[2]));
    if (PyErr_Occurred()) return nullptr;
    PyThreadState* state = PyEval_SaveThread();
    const char* failure = nullptr;
    run_with_team(threads, [&] { failure = run(*program, seconds); });
    PyEval_RestoreThread(state);
    return !failure ? Py_NewRef(Py_None) : *failure ? refuse(failure) : PyErr_NoMemory();
}

}  // namespace normopt
