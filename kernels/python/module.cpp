// The Python module: converts arguments by the types in kernels.h, and runs each kernel without the GIL.
#include <Python.h>

#include <algorithm>
#include <cstddef>
#include <exception>
#include <string_view>
#include <tuple>
#include <type_traits>
#include <utility>

#include "cpu/boxes.h"
#include "cpu/conv_training.h"
#include "cpu/elements.h"
#include "cpu/narrow_kernels.h"
#include "cpu/processor.h"
#include "digest.h"
#include "objects.h"
#include "programs.h"
#include "tensors.h"

namespace normopt {
namespace {

template <class T>
T from_python(PyObject* object) {
    if constexpr (std::is_pointer_v<T>) {
        return static_cast<T>(PyLong_AsVoidPtr(object));
    } else if constexpr (std::is_floating_point_v<T>) {
        return PyFloat_AsDouble(object);
    } else if constexpr (std::is_same_v<T, std::string_view>) {
        const char* text = PyErr_Occurred() ? nullptr : PyUnicode_AsUTF8AndSize(object, nullptr);
        return text ? text : "";
    } else if constexpr (std::is_same_v<T, Pixels>) {
        long long address = 0, pitch = 0;
        int element = 0, zero_point = 0;
        float scale = 0;
        if (!PyErr_Occurred()) PyArg_ParseTuple(object, "LLifi", &address, &pitch, &element, &scale, &zero_point);
        return {reinterpret_cast<void*>(address), pitch, Element(element), scale, zero_point};
    } else if constexpr (std::is_same_v<T, std::vector<Index>>) {
        T values;
        const Py_ssize_t size = PyTuple_Size(object);
        for (Py_ssize_t i = 0; i < size; ++i) values.push_back(from_python<Index>(PyTuple_GetItem(object, i)));
        return values;
    } else if constexpr (std::is_same_v<T, ConvShape>) {
        T shape{};
        Index sizes[sizeof(T) / sizeof(Index)];
        constexpr Py_ssize_t kLeast = offsetof(ConvShape, x_pitch) / sizeof(Index), kMost = std::size(sizes);
        const Py_ssize_t given = PyErr_Occurred() ? 0 : std::clamp(PyTuple_Size(object), kLeast, kMost);
        for (Py_ssize_t i = 0; i < given && !PyErr_Occurred(); ++i) {
            if (PyObject* size = PyTuple_GetItem(object, i)) sizes[i] = from_python<Index>(size);
        }
        if (!PyErr_Occurred()) std::memcpy(static_cast<void*>(&shape), sizes, given * sizeof(Index));
        return shape;
    } else {
        return static_cast<T>(PyLong_AsLongLong(object));
    }
}

template <class Result, class... Args, std::size_t... position>
PyObject* call(Result (*kernel)(Args...), [[maybe_unused]] PyObject* const* objects, std::index_sequence<position...>) {
    std::tuple<std::decay_t<Args>...> args{from_python<std::decay_t<Args>>(objects[position])...};
    if (PyErr_Occurred()) return nullptr;
    const auto run = [&] {
        WithoutGil released;
        return std::apply(kernel, std::move(args));
    };
    if constexpr (std::is_void_v<Result>) {
        run();
        // Not Py_RETURN_NONE: from 3.12 on its headers omit the reference count that 3.11 needs.
        return Py_NewRef(Py_None);
    } else if constexpr (std::is_same_v<Result, Index>) {
        return PyLong_FromLongLong(run());
    } else {
        return PyBool_FromLong(run());
    }
}

template <class Result, class... Args>
PyObject* call(Result (*kernel)(Args...), PyObject* const* objects, Py_ssize_t count) {
    if (count != sizeof...(Args)) {
        return PyErr_Format(PyExc_TypeError, "expected %zu arguments, got %zd", sizeof...(Args), count);
    }
    try {
        return call(kernel, objects, std::index_sequence_for<Args...>{});
    } catch (const Declined& declined) {
        return refuse(declined.reason);
    } catch (const std::exception&) {  // allocation is the only other thing in a kernel that throws
        return PyErr_NoMemory();
    }
}

template <auto kernel>
PyMethodDef bind(const char* name) {
    return variadic(name, [](PyObject*, PyObject* const* args, Py_ssize_t count) { return call(kernel, args, count); });
}

PyObject* processor_supports(PyObject*, PyObject* instruction_set) {
    const char* name = PyUnicode_AsUTF8AndSize(instruction_set, nullptr);
    return name ? PyBool_FromLong(processor_runs(name)) : nullptr;
}

PyMethodDef methods[] = {
    bind<variance>("variance"),
    bind<batch_norm>("batch_norm"),
    bind<concat_batch_norm>("concat_batch_norm"),
    bind<batch_norm_backward>("batch_norm_backward"),
    bind<group_norm>("group_norm"),
    bind<group_norm_backward>("group_norm_backward"),
    bind<adaptive_avg_pool>("adaptive_avg_pool"),
    bind<adaptive_avg_pool_backward>("adaptive_avg_pool_backward"),
    bind<activate>("activate"),
    bind<activate_backward>("activate_backward"),
    bind<conv2d>("conv2d"),
    bind<conv2d_input_gradient>("conv2d_input_gradient"),
    bind<conv2d_weight_gradient>("conv2d_weight_gradient"),
    bind<reduce>("reduce"),
    bind<renorm>("renorm"),
    bind<pack_narrow_weight>("pack_narrow_weight"),
    bind<free_narrow_pack>("free_narrow_pack"),
    bind<narrow_conv2d>("narrow_conv2d"),
    bind<max_pool>("max_pool"),
    bind<nms>("nms"),
    bind<roi_align>("roi_align"),
    bind<release_memory>("release_memory"),
    bind<borrow_threads>("borrow_threads"),
    variadic("recognize", recognize),
    variadic("per_channel", per_channel),
    variadic("digest", digest),
    {"plain", plain, METH_O, nullptr},
    {"dense", dense, METH_O, nullptr},
    {"allocate", allocate, METH_O, nullptr},
    {"processor_supports", processor_supports, METH_O, nullptr},
    {},
};

int complete(PyObject* module) {
    if (PyModule_AddFunctions(module, program_methods) < 0) return -1;
    return PyModule_AddStringConstant(module, "INSTRUCTION_SET", kInstructionSet);
}

PyModuleDef_Slot slots[] = {{Py_mod_exec, reinterpret_cast<void*>(complete)}, {}};
PyModuleDef definition = {PyModuleDef_HEAD_INIT, "cpu", nullptr, 0, methods, slots, nullptr, nullptr, nullptr};

}  // namespace
}  // namespace normopt

#define NORMOPT_JOIN(a, b) a##b
#define NORMOPT_INIT(module) NORMOPT_JOIN(PyInit_, module)

PyMODINIT_FUNC NORMOPT_INIT(NORMOPT_MODULE)() { return PyModuleDef_Init(&normopt::definition); }
