#include "programs.h"

#include <pthread.h>
#include <unistd.h>
#ifdef __linux__
#include <sys/syscall.h>
#endif

#include <cerrno>
#include <system_error>

#include "library.h"
#include "objects.h"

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

int thread_count(PyObject* object, int least = 1) {
    const Index threads = integer(object);
    if (least <= threads && threads <= kMostThreads) return threads;
    throw Malformed("threads: " + std::to_string(threads) + " is not from 1 to " + std::to_string(kMostThreads));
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

template <class T>
constexpr const char* capsule_name() {
    return std::is_same_v<T, Filter>    ? "filter"
           : std::is_same_v<T, Program> ? "program"
           : std::is_same_v<T, Model>   ? "model"
                                        : "binding";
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
        if constexpr (std::is_same_v<T, Program>)
            library->release_arenas(*unwrap<T>(dying));  // a binding may outlive it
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

// A file's text need not be UTF-8.
PyObject* to_python(const std::string& text) { return PyUnicode_DecodeUTF8(text.data(), text.size(), "replace"); }

std::vector<Index> integers(PyObject* sequence) {
    std::vector<Index> all;
    for_items(sequence, [&](PyObject* item) { all.push_back(integer(item)); });
    return all;
}

// usable_cores() -> how many threads a run takes by default
PyObject* count_cores(const Kernels&, Arguments) { return PyLong_FromLong(library->usable_cores()); }

// choose_microkernel(dtype) -> the name of the one that multiplies such a weight
PyObject* name_microkernel(const Kernels& kernels, Arguments args) {
    const std::string_view name = library->choose_microkernel(kernels, to_value(args[0])).name;
    return PyUnicode_FromStringAndSize(name.data(), name.size());
}

// pack_filter(description, weight, threads) -> filter
PyObject* pack_filter(const Kernels& kernels, Arguments args) {
    const Value description = to_value(args[0]);
    const Constant weight = borrow(args[1]);
    const int threads = thread_count(args[2]);
    return wrap([&] {
        const WithoutGil released;
        return library->pack_filter(kernels, description, weight, threads);
    }());
}

// parse_program(table, constants, filters) -> program
PyObject* parse_program(const Kernels& kernels, Arguments args) {
    Constants constants;
    Filters filters;
    for_entries(args[1], [&](std::string name, PyObject* item) { constants[name] = borrow(item); });
    for_entries(args[2], [&](std::string name, PyObject* item) { filters[name] = unwrap<Filter>(item); });
    return wrap(library->parse_program(kernels, to_value(args[0]), constants, std::move(filters)));
}

// checksum(buffer) -> int
PyObject* sum_buffer(const Kernels& kernels, Arguments args) {
    const Constant buffer = borrow(args[0]);
    return PyLong_FromUnsignedLongLong(kernels.checksum(buffer.data.get(), buffer.bytes, 0));
}

// Each as (name, dtype, shape).
PyObject* describe_specs(const std::vector<TensorSpec>& specs) {
    return tuple_of(specs.size(), [&](Py_ssize_t i) {
        const TensorSpec& spec = specs[i];
        const auto size = [&](Py_ssize_t axis) {
            return spec.shape[axis] < 0 ? to_python(spec.axes[axis]) : PyLong_FromLongLong(spec.shape[axis]);
        };
        return Py_BuildValue("NsN", to_python(spec.name), kScalars[int(spec.dtype)], tuple_of(spec.shape.size(), size));
    });
}

// load_model(path as bytes, threads or 0) -> (model, file, threads, inputs, outputs, the interface as JSON)
PyObject* load_model(const Kernels& kernels, Arguments args) try {
    char* path;
    checked(PyBytes_AsStringAndSize(args[0], &path, nullptr) == 0);
    const int threads = thread_count(args[1], 0);
    const auto model = [&] {
        const WithoutGil released;
        return library->load_model(kernels, path, threads);
    }();
    return Py_BuildValue("NNiNNN", wrap(model), PyUnicode_DecodeFSDefault(model->name.c_str()), model->threads,
                         describe_specs(model->inputs), describe_specs(model->outputs),
                         to_python(model->interface_json));
} catch (const std::system_error& error) {
    errno = error.code().value();
    return PyErr_SetFromErrnoWithFilename(PyExc_OSError, PyBytes_AsString(args[0]));
}

// release_arenas(program)
PyObject* release_arenas(const Kernels&, Arguments args) {
    library->release_arenas(*unwrap<Program>(args[0]));
    return Py_NewRef(Py_None);
}

// -> (binding, external, inputs, outputs, arena_bytes)
PyObject* describe_binding(const std::shared_ptr<Binding>& binding) {
    const Program* const program = &binding->program();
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

// bind_program(program, axes, separate)
PyObject* bind_program(const Kernels&, Arguments args) {
    return describe_binding(library->bind_program(unwrap<Program>(args[0]), integers(args[1]), args[2] == Py_True));
}

// bind_model(model, each input's shape, separate)
PyObject* bind_model(const Kernels&, Arguments args) {
    std::vector<Shape> shapes;
    for_items(args[1], [&](PyObject* shape) { shapes.push_back(integers(shape)); });
    return describe_binding((*unwrap<Model>(args[0]).*library->bind_model)(shapes, args[2] == Py_True));
}

void call_host(PyObject* host, Index id, const std::vector<Tensor>& operands, const Frame& frame) {
    PyObject* described = checked(tuple_of(operands.size(), [&](Py_ssize_t i) {
        const Tensor& x = operands[i];
        return Py_BuildValue("NNN", PyLong_FromVoidPtr(frame.at<void>(x)), numbers(x.shape, x.rank),
                             numbers(x.strides, x.rank));
    }));
    Py_DECREF(checked(PyObject_CallFunction(host, "LN", static_cast<long long>(id), described)));
}

template <class Run>
void run_released(RunOptions options, PyObject* host, Run run) {
    WithoutGil released;
    if (host != Py_None) {
        options.host = [&](Index id, const std::vector<Tensor>& operands, const Frame& frame) {
            released.with_gil([&] { call_host(host, id, operands, frame); });
        };
    }
    options.poll = [&] {
        if (on_main_thread()) released.with_gil([] { checked(PyErr_CheckSignals() == 0); });
    };
    run(options);
}

// Takes addresses, or arrays that the caller keeps while the program runs.
std::vector<std::uintptr_t> addresses_of(PyObject* memories, const Binding& binding) {
    const std::vector<int>& externals = binding.program().externals;
    std::vector<std::uintptr_t> addresses;
    for_items(memories, [&](PyObject* memory) {
        if (PyLong_Check(memory)) return addresses.push_back(integer(memory));
        const Constant buffer = borrow(memory);
        if (addresses.size() < externals.size() && buffer.bytes != binding.bytes(externals[addresses.size()])) {
            throw Malformed("an array does not have the size of its buffer");
        }
        addresses.push_back(std::uintptr_t(buffer.data.get()));
    });
    return addresses;
}

// run_binding(binding, addresses or arrays, threads, host, timed) -> None, or each step's seconds
PyObject* run_binding(const Kernels&, Arguments args) {
    const Binding& binding = *unwrap<Binding>(args[0]);
    const auto addresses = addresses_of(args[1], binding);
    const bool timed = args[4] == Py_True;
    std::vector<double> seconds(timed ? binding.program().steps.size() : 0);
    run_released({thread_count(args[2]), {}, {}, timed ? seconds.data() : nullptr}, args[3],
                 [&](const RunOptions& options) { library->run_binding(binding, addresses, options); });
    if (!timed) return Py_NewRef(Py_None);
    return tuple_of(seconds.size(), [&](Py_ssize_t i) { return PyFloat_FromDouble(seconds[i]); });
}

// run_model(model, binding, arrays, threads)
PyObject* run_model(const Kernels&, Arguments args) {
    const Model& model = *unwrap<Model>(args[0]);
    const Binding& binding = *unwrap<Binding>(args[1]);
    const auto addresses = addresses_of(args[2], binding);
    run_released({thread_count(args[3]), {}, {}}, Py_None,
                 [&](const RunOptions& options) { (model.*library->run_model)(binding, addresses, options); });
    return Py_NewRef(Py_None);
}

PyObject* raise(const char* name, const char* message) {
    const Owned errors(PyImport_ImportModule("normopt_runtime.errors"));
    const Owned type(errors ? PyObject_GetAttrString(errors.get(), name) : nullptr);
    return type ? PyErr_Format(type.get(), "%s", message) : nullptr;
}

template <PyObject* (*function)(const Kernels&, Arguments), Py_ssize_t arguments>
PyObject* guarded(PyObject* build, Arguments args, Py_ssize_t count) try {
    if (count != arguments) return PyErr_Format(PyExc_TypeError, "expected %zd arguments, got %zd", arguments, count);
    return function(kernels_of(build), args);
} catch (const Raised&) {
    return nullptr;
} catch (const Refused& error) {
    return raise("Refused", error.what());
} catch (const Declined& declined) {
    return raise("Declined", declined.reason);
} catch (const BadValues& error) {
    return raise("Declined", error.what());
} catch (const BadFile& error) {
    return raise("BadFile", error.what());
} catch (const Malformed& error) {
    return PyErr_Format(PyExc_ValueError, "%s", error.what());
} catch (const std::invalid_argument& error) {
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
    variadic("load_model", guarded<load_model, 2>),
    variadic("bind_model", guarded<bind_model, 3>),
    variadic("run_model", guarded<run_model, 4>),
    variadic("release_arenas", guarded<release_arenas, 1>),
    variadic("bind_program", guarded<bind_program, 3>),
    variadic("run_binding", guarded<run_binding, 5>),
    {},
};

}  // namespace normopt
