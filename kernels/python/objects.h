// Holding Python's objects, and letting go of its lock.
#pragma once

#include <Python.h>

#include <memory>

namespace normopt {

struct Release {
    void operator()(PyObject* object) const { Py_DECREF(object); }
};
using Owned = std::unique_ptr<PyObject, Release>;

// A tuple of item(i) for i in [0, size), where `item` returns a new reference or null.
template <class Item>
PyObject* tuple_of(Py_ssize_t size, Item item) {
    Owned tuple(PyTuple_New(size));
    for (Py_ssize_t i = 0; tuple && i < size; ++i) {
        PyObject* value = item(i);
        if (!value || PyTuple_SetItem(tuple.get(), i, value) < 0) return nullptr;
    }
    return tuple.release();
}

inline PyMethodDef variadic(const char* name, PyObject* (*function)(PyObject*, PyObject* const*, Py_ssize_t)) {
    return {name, reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(function)), METH_FASTCALL, nullptr};
}

class WithoutGil {
public:
    // While Python exits, this ends a daemon thread by unwinding its stack.
    ~WithoutGil() noexcept(false) {
        if (state_) PyEval_RestoreThread(state_);
    }

    // Takes the GIL for the time of `body`, and keeps it if that throws.
    template <class Body>
    void with_gil(const Body& body) {
        PyThreadState* const state = state_;
        state_ = nullptr;
        PyEval_RestoreThread(state);
        body();
        state_ = PyEval_SaveThread();
    }

private:
    PyThreadState* state_ = PyEval_SaveThread();
};

}  // namespace normopt
