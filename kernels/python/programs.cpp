#include "programs.h"

#include <pthread.h>
#include <unistd.h>
#ifdef __linux__
#include <sys/syscall.h>
#endif

#include "cpu/simd.h"
#include "cpu/team.h"
#include "objects.h"
#include "runtime/binding.h"
#include "runtime/checksum.h"
#include "runtime/loader.h"

namespace normopt {
namespace {

using namespace runtime;
using Arguments = PyObject* const*;

// Python's exception is set already.
struct Raised {};

template <class T>
T checked(T result) {
    if (!result) throw Raised{};
    return result;
}

Index integer(PyObject* object) {
    int overflow;
    const Index value = PyLong_AsLongLongAndOverflow(object, &overflow);
    if (value == -1 && PyErr_Occurred()) throw Raised{};
    if (overflow) throw Malformed("an integer does not fit 64 bits");
    return value;
}

int thread_count(PyObject* object) {
    return within("threads", [&] { return Value(integer(object)).integer(1, 4096); });
}

std::string text(PyObject* object) {
    if (!PyUnicode_Check(object)) throw Malformed("a name is not a string");
    Py_ssize_t size;
    const char* letters = checked(PyUnicode_AsUTF8AndSize(object, &size));
    return std::string(letters, size);
}

template <class Body>
void for_items(PyObject* sequence, Body body) {
    const Owned tuple(checked(PySequence_Tuple(sequence)));
    for (Py_ssize_t i = 0, size = PyTuple_Size(tuple.get()); i < size; ++i) body(PyTuple_GetItem(tuple.get(), i));
}

template <class Body>
void for_entries(PyObject* dict, Body body) {
    if (!PyDict_Check(dict)) throw Malformed("expected a dict");
    PyObject *key, *item;
    for (Py_ssize_t at = 0; PyDict_Next(dict, &at, &key, &item);) body(text(key), item);
}

Value to_value(PyObject* object, int depth = 0) {
    if (depth > 32) throw Malformed("the table is nested too deeply");
    if (object == Py_None) return {};
    if (PyBool_Check(object)) return Value(object == Py_True);
    if (PyLong_Check(object)) return Value(integer(object));
    if (PyUnicode_Check(object)) return Value(text(object));
    if (PyFloat_Check(object)) return Value(PyFloat_AsDouble(object));
    if (PyDict_Check(object)) {
        Value::Map map;
        for_entries(object, [&](std::string key, PyObject* item) { map.emplace_back(key, to_value(item, depth + 1)); });
        return Value(std::move(map));
    }
    if (!PyList_Check(object) && !PyTuple_Check(object)) {
        const Owned name(checked(PyType_GetName(Py_TYPE(object))));
        throw Malformed("a table cannot hold an object of type " + text(name.get()));
    }
    Value::List list;
    for_items(object, [&](PyObject* item) { list.push_back(to_value(item, depth + 1)); });
    return Value(std::move(list));
}

// Keeps the object's memory in place. Only a capsule's destructor drops the last owner, so it has the GIL then.
Constant borrow(PyObject* object) {
    const std::shared_ptr<Py_buffer> buffer(new Py_buffer{},
                                            [](Py_buffer* held) { PyBuffer_Release(held), delete held; });
    checked(PyObject_GetBuffer(object, buffer.get(), PyBUF_SIMPLE) == 0);
    return {{buffer, buffer->buf}, buffer->len};
}

// Each build has names of its own, since it cannot use what another has packed.
template <class T>
const char* capsule_name() {
    const char* kind = std::is_same_v<T, Filter> ? " filter" : std::is_same_v<T, Program> ? " program" : " binding";
    static const std::string& name = *new std::string(kInstructionSet + std::string(kind));
    return name.c_str();
}

template <class T>
const std::shared_ptr<T>& unwrap(PyObject* capsule) {
    if (!PyCapsule_IsValid(capsule, capsule_name<T>())) throw Malformed(std::string("expected: ") + capsule_name<T>());
    return *static_cast<std::shared_ptr<T>*>(PyCapsule_GetPointer(capsule, capsule_name<T>()));
}

template <class T>
PyObject* wrap(std::shared_ptr<T> object) {
    auto held = std::make_unique<std::shared_ptr<T>>(std::move(object));
    PyObject* capsule = checked(PyCapsule_New(held.get(), capsule_name<T>(), [](PyObject* dying) {
        if constexpr (std::is_same_v<T, Program>) unwrap<T>(dying)->arenas.release();  // a binding may outlive it
        delete &unwrap<T>(dying);
    }));
    held.release();
    return capsule;
}

PyObject* numbers(const Index* values, int count) {
    return tuple_of(count, [=](Py_ssize_t i) { return PyLong_FromLongLong(values[i]); });
}

bool on_main_thread() {
#if defined(__linux__)
    return syscall(SYS_gettid) == getpid();
#elif defined(__APPLE__)
    return pthread_main_np();
#else
    return true;
#endif
}

// usable_cores() -> how many threads a run takes by default
PyObject* count_cores(Arguments) { return PyLong_FromLong(usable_cores()); }

// choose_microkernel(dtype) -> the name of the one that multiplies such a weight
PyObject* name_microkernel(Arguments args) {
    const std::string_view name = choose_microkernel(Scalar(to_value(args[0]).choice(kScalars))).name;
    return PyUnicode_FromStringAndSize(name.data(), name.size());
}

// pack_filter(description, weight, threads) -> filter
PyObject* pack_filter(Arguments args) {
    const auto filter = std::make_shared<Filter>(to_value(args[0]));
    const Constant weight = borrow(args[1]);
    const int threads = thread_count(args[2]);
    {
        const WithoutGil released;
        filter->pack(weight.data.get(), weight.bytes, threads);
    }
    return wrap(filter);
}

// parse_program(table, constants, filters) -> program
PyObject* parse_program(Arguments args) {
    Constants constants;
    Filters filters;
    for_entries(args[1], [&](std::string name, PyObject* item) { constants[name] = borrow(item); });
    for_entries(args[2], [&](std::string name, PyObject* item) { filters[name] = unwrap<Filter>(item); });
    return wrap(std::make_shared<Program>(to_value(args[0]), constants, std::move(filters)));
}

// checksum(buffer) -> int
PyObject* sum_buffer(Arguments args) {
    const Constant buffer = borrow(args[0]);
    return PyLong_FromUnsignedLongLong(checksum(buffer.data.get(), buffer.bytes));
}

// load_program(table, {name: (offset, bytes, checksum)}, descriptor, threads) -> program
PyObject* load_program(Arguments args) {
    std::unordered_map<std::string, Stored> tensors;
    for_entries(args[1], [&](std::string name, PyObject* item) {
        long long offset, bytes;
        unsigned long long sum;
        checked(PyArg_ParseTuple(item, "LLK", &offset, &bytes, &sum));
        tensors[name] = {offset, bytes, sum};
    });
    const Value table = to_value(args[0]);
    const int descriptor = integer(args[2]), threads = thread_count(args[3]);
    return wrap([&] {
        const WithoutGil released;
        return load(table, tensors, descriptor, threads);
    }());
}

// release_arenas(program)
PyObject* release_arenas(Arguments args) {
    unwrap<Program>(args[0])->arenas.release();
    return Py_NewRef(Py_None);
}

// bind_program(program, axes, separate) -> (binding, external, inputs, outputs, arena_bytes)
PyObject* bind_program(Arguments args) {
    const auto& program = unwrap<Program>(args[0]);
    std::vector<Index> axes;
    for_items(args[1], [&](PyObject* size) { axes.push_back(integer(size)); });
    const auto binding = std::make_shared<Binding>(program, axes, args[2] == Py_True);
    const auto describe = [&](const std::vector<Operand>& operands) {
        return tuple_of(operands.size(), [&](Py_ssize_t i) {
            const Tensor x = binding->bound()[operands[i]];
            return Py_BuildValue("isLNN", x.address.region - 1, kScalars[int(x.dtype)],
                                 static_cast<long long>(x.offset), numbers(x.shape, x.rank),
                                 numbers(x.strides, x.rank));
        });
    };
    Owned capsule(wrap(binding));
    const auto bytes = [&](Py_ssize_t i) { return PyLong_FromLongLong(binding->bytes(program->externals[i])); };
    return Py_BuildValue("ONNNL", capsule.get(), tuple_of(program->externals.size(), bytes), describe(program->inputs),
                         describe(program->outputs), static_cast<long long>(binding->arena_bytes()));
}

void call_host(PyObject* host, Index id, const std::vector<Tensor>& operands, const Frame& frame) {
    PyObject* described = checked(tuple_of(operands.size(), [&](Py_ssize_t i) {
        const Tensor& x = operands[i];
        return Py_BuildValue("NNN", PyLong_FromVoidPtr(frame.at<void>(x)), numbers(x.shape, x.rank),
                             numbers(x.strides, x.rank));
    }));
    Py_DECREF(checked(PyObject_CallFunction(host, "LN", static_cast<long long>(id), described)));
}

void run_released(const Binding& binding, const std::vector<std::uintptr_t>& addresses, RunOptions options,
                  PyObject* host) {
    WithoutGil released;
    if (host != Py_None) {
        options.host = [&](Index id, const std::vector<Tensor>& operands, const Frame& frame) {
            released.with_gil([&] { call_host(host, id, operands, frame); });
        };
    }
    options.poll = [&] {
        if (on_main_thread()) released.with_gil([] { checked(PyErr_CheckSignals() == 0); });
    };
    binding.run(addresses, options);
}

// Of an array, which the caller keeps while the program runs.
std::uintptr_t address_of(PyObject* array, const Binding& binding, std::size_t position) {
    const Constant buffer = borrow(array);
    const std::vector<int>& externals = binding.program().externals;
    if (position < externals.size() && buffer.bytes != binding.bytes(externals[position])) {
        throw Malformed("an array does not have the size of its buffer");
    }
    return std::uintptr_t(buffer.data.get());
}

// run_binding(binding, addresses or arrays, threads, host, timed) -> None, or each step's seconds
PyObject* run_binding(Arguments args) {
    const Binding& binding = *unwrap<Binding>(args[0]);
    std::vector<std::uintptr_t> addresses;
    for_items(args[1], [&](PyObject* memory) {
        addresses.push_back(PyLong_Check(memory) ? integer(memory) : address_of(memory, binding, addresses.size()));
    });
    const bool timed = args[4] == Py_True;
    std::vector<double> seconds(timed ? binding.program().steps.size() : 0);
    run_released(binding, addresses, {thread_count(args[2]), {}, {}, timed ? seconds.data() : nullptr}, args[3]);
    if (!timed) return Py_NewRef(Py_None);
    return tuple_of(seconds.size(), [&](Py_ssize_t i) { return PyFloat_FromDouble(seconds[i]); });
}

PyObject* raise(const char* name, const char* message) {
    const Owned errors(PyImport_ImportModule("normopt_runtime.errors"));
    const Owned type(errors ? PyObject_GetAttrString(errors.get(), name) : nullptr);
    return type ? PyErr_Format(type.get(), "%s", message) : nullptr;
}

template <PyObject* (*function)(Arguments), Py_ssize_t arguments>
PyObject* guarded(PyObject*, Arguments args, Py_ssize_t count) try {
    if (count != arguments) return PyErr_Format(PyExc_TypeError, "expected %zd arguments, got %zd", arguments, count);
    return function(args);
} catch (const Raised&) {
    return nullptr;
} catch (const Refused& error) {
    return raise("Refused", error.what());
} catch (const Declined& declined) {
    return raise("Declined", declined.reason);
} catch (const Malformed& error) {
    return PyErr_Format(PyExc_ValueError, "%s", error.what());
} catch (const std::invalid_argument& error) {  // NORMOPT_WITHOUT
    return PyErr_Format(PyExc_ValueError, "%s", error.what());
} catch (const std::exception&) {  // allocation is the only other thing that throws
    return PyErr_NoMemory();
}

}  // namespace

PyMethodDef program_methods[] = {
    variadic("usable_cores", guarded<count_cores, 0>),
    variadic("choose_microkernel", guarded<name_microkernel, 1>),
    variadic("pack_filter", guarded<pack_filter, 3>),
    variadic("parse_program", guarded<parse_program, 3>),
    variadic("checksum", guarded<sum_buffer, 1>),
    variadic("load_program", guarded<load_program, 4>),
    variadic("release_arenas", guarded<release_arenas, 1>),
    variadic("bind_program", guarded<bind_program, 3>),
    variadic("run_binding", guarded<run_binding, 5>),
    {},
};

}  // namespace normopt
