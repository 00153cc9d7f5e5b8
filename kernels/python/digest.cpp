// Tells in microseconds whether anything has been done to a model. Objects count by their addresses.
#include "digest.h"

#include <algorithm>
#include <cstring>

#include "cpu/kernels.h"

namespace normopt {
namespace {

class Digest {
public:
    void add(std::uint64_t word) { value = mix(value, word); }
    void add(const void* address) { add(std::uintptr_t(address)); }

    void add_memory(const char* from, Index bytes) {
        std::uint64_t lanes[4] = {}, word;
        for (; bytes >= 32; bytes -= 32) {
            for (auto& lane : lanes) std::memcpy(&word, from, 8), lane = mix(lane, word), from += 8;
        }
        for (; bytes > 0; bytes -= 8, from += 8)
            word = 0, std::memcpy(&word, from, std::min<Index>(8, bytes)), add(word);
        add(lanes[0] + 3 * lanes[1] + 5 * lanes[2] + 7 * lanes[3]);
    }

    // A dict or list by its items, a pair by that item or attribute, and anything else by its class.
    void add_object(PyObject* object) {
        add(Py_TYPE(object));
        if (PyDict_Check(object)) {
            PyObject *key, *item;
            for (Py_ssize_t at = 0; PyDict_Next(object, &at, &key, &item);) {
                add(std::uintptr_t(item) + (std::uintptr_t(key) << 17));
            }
        } else if (PyList_Check(object)) {
            for (Py_ssize_t i = 0, size = PyList_Size(object); i < size; ++i) add(PyList_GetItem(object, i));
        } else if (PyTuple_Check(object)) {
            PyObject *holder = PyTuple_GetItem(object, 0), *name = PyTuple_GetItem(object, 1);
            if (PyDict_Check(holder)) return add(PyDict_GetItem(holder, name));
            PyObject* attribute = PyObject_GetAttr(holder, name);
            add(attribute);
            attribute ? Py_DECREF(attribute) : PyErr_Clear();
        }
    }

    std::uint64_t value = 0;

private:
    static std::uint64_t mix(std::uint64_t state, std::uint64_t word) {
        state = (state ^ word) * 0x9e3779b97f4a7c15;
        return (state ^ state >> 32) + 1;
    }
};

// CPython keeps a dict's keys, and an instance's values, behind its fifth and sixth words. It is only a hint.
void prefetch_entries(PyObject* object) {
    if (!PyDict_Check(object)) return;
    std::uintptr_t tables[2];
    std::memcpy(tables, reinterpret_cast<const char*>(object) + 4 * sizeof(void*), sizeof tables);
    const Index bytes = std::min<Index>(1024, PyDict_Size(object) * 32);
    for (const std::uintptr_t table : tables) {
        for (Index at = 0; table && bytes && at < bytes + 64; at += 64) {
            __builtin_prefetch(reinterpret_cast<const void*>(table + at));
        }
    }
}

}  // namespace

PyObject* digest(PyObject*, PyObject* const* args, Py_ssize_t count) {
    if (count != 3) return PyErr_Format(PyExc_TypeError, "expected 3 arguments, got %zd", count);
    constexpr Index kAhead = 16;  // a call of the model has pushed all this out of the caches
    const Index objects = PyTuple_Size(args[0]), spans = PyLong_AsLongLong(args[2]);
    const auto* span = static_cast<const Index*>(PyLong_AsVoidPtr(args[1]));
    if (PyErr_Occurred()) return nullptr;
    Digest digest;
    for (Index i = 0; i < objects; ++i) {
        if (i + 2 * kAhead < objects) {
            const char* coming = reinterpret_cast<const char*>(PyTuple_GetItem(args[0], i + 2 * kAhead));
            __builtin_prefetch(coming), __builtin_prefetch(coming + 40);
        }
        if (i + kAhead / 2 < objects) prefetch_entries(PyTuple_GetItem(args[0], i + kAhead / 2));
        digest.add_object(PyTuple_GetItem(args[0], i));
    }
    for (Index i = 0; i < spans; ++i) {
        if (i + kAhead < spans) __builtin_prefetch(reinterpret_cast<const void*>(span[2 * (i + kAhead)]));
        digest.add_memory(reinterpret_cast<const char*>(span[2 * i]), span[2 * i + 1]);
    }
    return PyLong_FromUnsignedLongLong(digest.value);
}

}  // namespace normopt
