// The extension. It makes a Python module for each build of the kernels, whose functions convert their arguments by the
// types in kernels.h, and run without the GIL.
#include <Python.h>

#include <algorithm>
#include <cstddef>
#include <exception>
#include <tuple>
#include <type_traits>
#include <utility>

#include "digest.h"
#include "library.h"
#include "objects.h"
#include "programs.h"
#include "runtime/normopt.h"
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

// Takes a member of `Kernels` or of `Internals`.
template <auto function>
PyMethodDef bind(const char* name) {
    return variadic(name, [](PyObject* build, PyObject* const* args, Py_ssize_t count) {
        if constexpr (std::is_invocable_v<decltype(function), Kernels>) {
            return call(kernels_of(build).*function, args, count);
        } else {
            return call(library->*function, args, count);
        }
    });
}

PyMethodDef methods[] = {
    bind<&Kernels::variance>("variance"),
    bind<&Kernels::batch_norm>("batch_norm"),
    bind<&Kernels::concat_batch_norm>("concat_batch_norm"),
    bind<&Kernels::batch_norm_backward>("batch_norm_backward"),
    bind<&Kernels::group_norm>("group_norm"),
    bind<&Kernels::group_norm_backward>("group_norm_backward"),
    bind<&Kernels::adaptive_avg_pool>("adaptive_avg_pool"),
    bind<&Kernels::adaptive_avg_pool_backward>("adaptive_avg_pool_backward"),
    bind<&Kernels::activate>("activate"),
    bind<&Kernels::activate_backward>("activate_backward"),
    bind<&Kernels::conv2d>("conv2d"),
    bind<&Kernels::conv2d_input_gradient>("conv2d_input_gradient"),
    bind<&Kernels::conv2d_weight_gradient>("conv2d_weight_gradient"),
    bind<&Kernels::reduce>("reduce"),
    bind<&Kernels::renorm>("renorm"),
    bind<&Kernels::pack_narrow_weight>("pack_narrow_weight"),
    bind<&Kernels::free_narrow_pack>("free_narrow_pack"),
    bind<&Kernels::narrow_conv2d>("narrow_conv2d"),
    bind<&Kernels::max_pool>("max_pool"),
    bind<&Kernels::nms>("nms"),
    bind<&Kernels::roi_align>("roi_align"),
    bind<&runtime::Internals::release_memory>("release_memory"),
    bind<&runtime::Internals::borrow_threads>("borrow_threads"),
    variadic("recognize", recognize),
    variadic("per_channel", per_channel),
    variadic("digest", digest),
    {"plain", plain, METH_O, nullptr},
    {"dense", dense, METH_O, nullptr},
    {"allocate", allocate, METH_O, nullptr},
    {},
};

PyModuleDef build_definition = {PyModuleDef_HEAD_INIT,
                                "normopt_runtime.build",
                                nullptr,
                                sizeof(void*),
                                methods,
                                nullptr,
                                nullptr,
                                nullptr,
                                nullptr};

PyObject* make_build(const Kernels& kernels) {
    Owned build(PyModule_Create(&build_definition));
    if (!build || PyModule_AddFunctions(build.get(), program_methods) < 0) return nullptr;
    *static_cast<const Kernels**>(PyModule_GetState(build.get())) = &kernels;
    return PyModule_AddStringConstant(build.get(), "INSTRUCTION_SET", kernels.name) < 0 ? nullptr : build.release();
}

int complete(PyObject* module) try {
    library = static_cast<const runtime::Internals*>(normopt_internals(NORMOPT_STAMP));
    if (!library) {
        PyErr_SetString(PyExc_ImportError, "this process has loaded the libnormopt.so of another version of normopt");
        return -1;
    }
    const auto runnable = library->runnable_builds();
    const Owned builds(tuple_of(runnable.size(), [&](Py_ssize_t i) { return make_build(*runnable[i]); }));
    if (!builds || PyModule_AddObjectRef(module, "BUILDS", builds.get()) < 0) return -1;
    return PyModule_AddStringConstant(module, "STAMP", NORMOPT_STAMP);
} catch (const std::bad_alloc&) {
    return PyErr_NoMemory(), -1;
}

PyModuleDef_Slot slots[] = {{Py_mod_exec, reinterpret_cast<void*>(complete)}, {}};
PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_binding", nullptr, 0, nullptr, slots, nullptr, nullptr, nullptr};

}  // namespace
}  // namespace normopt

PyMODINIT_FUNC PyInit__binding() { return PyModuleDef_Init(&normopt::definition); }
