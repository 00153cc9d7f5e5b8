// Tensors are read through DLPack: it needs no torch header, and one export costs less than half of what asking a
// tensor for its device, layout, dtype, shape, strides and address does.
#include "tensors.h"

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <memory>
#include <vector>

#include "library.h"
#include "objects.h"

namespace normopt {
namespace {

// The layout of DLPack's DLTensor, with which the contents of a "dltensor" capsule begin.
struct Exported {
    char* data;
    std::int32_t device_type, device_id, rank;
    std::uint8_t type_code, bits;
    std::uint16_t lanes;
    const Index *shape, *strides;
    std::uint64_t byte_offset;
};
constexpr int kCpuDevice = 1, kFloatCode = 2, kBFloatCode = 4;

// The start of DLPack's DLPackExchangeAPI, which newer versions of torch offer. It exports without allocating.
struct ExchangeApi {
    std::uint32_t major, minor;
    void *older, *allocate, *export_owned, *import_owned;
    int (*export_borrowed)(void* tensor, Exported* to);
};

decltype(ExchangeApi::export_borrowed) export_borrowed;
PyObject *tensor_type, *parameter_type, *to_dlpack, *unsupported, *is_neg;

// A non-empty CPU tensor of a dtype that has kernels, whose memory holds just what it appears to.
class View {
public:
    explicit View(PyObject* tensor) : exported_(open(tensor)) {}

    // False after an exception has been set.
    explicit operator bool() const { return exported_; }

    void* address() const { return exported_->data + exported_->byte_offset; }
    int rank() const { return exported_->rank; }
    Index size(int dim) const { return exported_->shape[dim]; }

    // Whether there are no gaps, with the dimensions in their order or with dimension 1 moved innermost.
    bool is_dense(bool channels_last) const {
        Index expected = 1;
        const auto next_is = [&](int dim) {
            const bool fits = size(dim) == 1 || exported_->strides[dim] == expected;
            expected *= size(dim);
            return fits;
        };
        if (channels_last && !((rank() == 4 || rank() == 5) && next_is(1))) return false;
        for (int dim = rank() - 1; dim >= 0; --dim) {
            if (!(channels_last && dim == 1) && !next_is(dim)) return false;
        }
        return true;
    }

    DType dtype = DType::float32;
    Index elements = 1;

private:
    const Exported* export_from(PyObject* tensor) {
        if (export_borrowed) return export_borrowed(tensor, &borrowed_) == 0 ? &borrowed_ : nullptr;
        capsule_.reset(PyObject_CallFunctionObjArgs(to_dlpack, tensor, nullptr));
        return capsule_ ? static_cast<const Exported*>(PyCapsule_GetPointer(capsule_.get(), "dltensor")) : nullptr;
    }

    const Exported* open(PyObject* tensor) {
        PyObject* type = reinterpret_cast<PyObject*>(Py_TYPE(tensor));
        if (type != tensor_type && type != parameter_type) return refuse("an argument is not a plain tensor");
        const Exported* exported = export_from(tensor);
        if (!exported) {
            const bool interrupted = PyErr_Occurred() && !PyErr_ExceptionMatches(PyExc_Exception);
            return interrupted ? nullptr : refuse("a tensor has no strided memory");
        }
        if (exported->device_type != kCpuDevice) return refuse("a tensor is not on the CPU");

        const int code = exported->type_code, bits = exported->bits;
        if (code == kFloatCode && bits == 16) {
            dtype = DType::float16;
        } else if (code == kBFloatCode && bits == 16) {
            dtype = DType::bfloat16;
        } else if (code != kFloatCode || bits != 32) {
            return refuse("a tensor is not float32, float16 or bfloat16");
        }
        for (int dim = 0; dim < exported->rank; ++dim) elements *= exported->shape[dim];
        if (elements == 0) return refuse("a tensor is empty");
        if (!exported->data || (exported->rank && !exported->strides)) return refuse("a tensor has no strided memory");

        const Owned negated(PyObject_CallMethodObjArgs(tensor, is_neg, nullptr));
        if (!negated) return nullptr;
        return negated.get() == Py_False ? exported : refuse("a tensor is a lazily negated view");
    }

    Owned capsule_;
    Exported borrowed_;
    const Exported* exported_;
};

decltype(export_borrowed) find_borrowing_export() {
    const Owned capsule(PyObject_GetAttrString(tensor_type, "__dlpack_c_exchange_api__"));
    const auto* api =
        static_cast<ExchangeApi*>(capsule ? PyCapsule_GetPointer(capsule.get(), "dlpack_exchange_api") : nullptr);
    PyErr_Clear();
    return api && api->major == 1 ? api->export_borrowed : nullptr;
}

// DLPack's DLManagedTensor, followed by what it points to.
struct Allocated {
    Exported tensor;
    void* context;
    void (*destroy)(Allocated*);
    std::vector<Index> sizes_and_strides;
    std::shared_ptr<float> buffer;
};

// torch renames the capsule when it takes the tensor over.
void destroy_unless_taken(PyObject* capsule) {
    if (PyCapsule_IsValid(capsule, "dltensor"))
        delete static_cast<Allocated*>(PyCapsule_GetPointer(capsule, "dltensor"));
}

}  // namespace

std::nullptr_t refuse(const char* reason) {
    PyErr_SetString(unsupported, reason);
    return nullptr;
}

PyObject* allocate(PyObject*, PyObject* layout) try {
    std::vector<Index> numbers(std::max<Py_ssize_t>(0, PyTuple_Size(layout)));
    for (std::size_t i = 0; i < numbers.size(); ++i) numbers[i] = PyLong_AsLongLong(PyTuple_GetItem(layout, i));
    if (PyErr_Occurred()) return nullptr;
    const int rank = numbers.size() / 2;
    Index elements = 1;
    for (int dim = 0; dim < rank; ++dim) {
        if (__builtin_mul_overflow(elements, numbers[dim], &elements) || elements >> 56) return PyErr_NoMemory();
    }
    auto* made = new Allocated{
        {}, nullptr, [](Allocated* self) { delete self; }, std::move(numbers), library->allocate(elements)};
    const Index* sizes = made->sizes_and_strides.data();
    char* data = reinterpret_cast<char*>(made->buffer.get());
    made->tensor = {data, kCpuDevice, 0, rank, kFloatCode, 32, 1, sizes, sizes + rank, 0};
    PyObject* capsule = PyCapsule_New(made, "dltensor", destroy_unless_taken);
    if (!capsule) delete made;
    return capsule;
} catch (const std::bad_alloc&) {
    return PyErr_NoMemory();
}

PyObject* recognize(PyObject*, PyObject* const* args, Py_ssize_t count) {
    if (count != 4) return PyErr_Format(PyExc_TypeError, "expected 4 arguments, got %zd", count);
    if (!tensor_type) {
        if (!(is_neg = PyUnicode_InternFromString("is_neg"))) return nullptr;
        tensor_type = Py_NewRef(args[0]);
        parameter_type = Py_NewRef(args[1]);
        to_dlpack = Py_NewRef(args[2]);
        unsupported = Py_NewRef(args[3]);
        export_borrowed = find_borrowing_export();
    }
    return Py_NewRef(Py_None);
}

PyObject* plain(PyObject*, PyObject* tensor) {
    const View view(tensor);
    return view ? Py_BuildValue("Ni", PyLong_FromVoidPtr(view.address()), int(view.dtype)) : nullptr;
}

PyObject* dense(PyObject*, PyObject* tensor) {
    const View view(tensor);
    if (!view) return nullptr;
    const bool channels_last = !view.is_dense(false);
    if (channels_last && !view.is_dense(true)) return refuse("a tensor is neither contiguous nor channels_last");
    PyObject* shape = tuple_of(view.rank(), [&](int dim) { return PyLong_FromLongLong(view.size(dim)); });
    return Py_BuildValue("NiNLO", PyLong_FromVoidPtr(view.address()), int(view.dtype), shape,
                         static_cast<long long>(view.elements), channels_last ? Py_True : Py_False);
}

PyObject* per_channel(PyObject*, PyObject* const* args, Py_ssize_t count) {
    constexpr Py_ssize_t kMostVectors = 4;
    if (count < 2 || count > 2 + kMostVectors) return PyErr_Format(PyExc_TypeError, "got %zd arguments", count);
    const DType input = DType(PyLong_AsLong(args[0]));
    const Index channels = PyLong_AsLongLong(args[1]);
    if (PyErr_Occurred()) return nullptr;

    void* addresses[kMostVectors] = {};
    DType common = DType::float32;
    bool first = true;
    for (Py_ssize_t i = 2; i < count; ++i) {
        if (args[i] == Py_None) continue;
        const View view(args[i]);
        if (!view) return nullptr;
        if (view.rank() != 1 || view.elements != channels || !view.is_dense(false)) {
            return refuse("a parameter is not a contiguous vector with one value per channel");
        }
        if (first ? view.dtype != DType::float32 && view.dtype != input : view.dtype != common) {
            return refuse("the parameters are neither all float32 nor all of the input's dtype");
        }
        addresses[i - 2] = view.address();
        common = view.dtype;
        first = false;
    }
    return tuple_of(count - 1,
                    [&](int i) { return i ? PyLong_FromVoidPtr(addresses[i - 1]) : PyLong_FromLong(int(common)); });
}

}  // namespace normopt
