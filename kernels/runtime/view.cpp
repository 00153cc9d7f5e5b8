#include "view.h"

#include <algorithm>
#include <numeric>

namespace normopt::runtime {
namespace {

[[noreturn]] void refuse(const Tensor& x, const std::string& fault) {
    throw Refused(x.role + (", of shape " + listed(x.shape, x.rank)) + " and strides " + listed(x.strides, x.rank) +
                  ", " + fault);
}

void require_sizes(const Tensor& x, const Index* sizes, std::size_t rank) {
    if (x && !std::equal(x.shape, x.shape + x.rank, sizes, sizes + rank)) {
        refuse(x, "should have the shape " + listed(sizes, rank));
    }
}

bool steps_as(const Tensor& x, const Index* strides) {
    for (int axis = 0; axis < x.rank; ++axis) {
        if (x.shape[axis] > 1 && x.strides[axis] != strides[axis]) return false;
    }
    return true;
}

}  // namespace

std::string listed(const Index* numbers, std::size_t count) {
    std::string text;
    for (std::size_t i = 0; i < count; ++i) text += (i ? ", " : "") + std::to_string(numbers[i]);
    return "[" + text + "]";
}

Index Tensor::elements() const { return std::accumulate(shape, shape + rank, Index(1), std::multiplies()); }

bool Tensor::is_dense() const {
    Index step = 1;
    for (int axis = rank - 1; axis >= 0; step *= shape[axis--]) {
        if (shape[axis] > 1 && strides[axis] != step) return false;
    }
    return true;
}

void Tensor::require_shape(std::initializer_list<Index> sizes) const {
    require_sizes(*this, sizes.begin(), sizes.size());
}

void Tensor::require_shape_of(const Tensor& other) const { require_sizes(*this, other.shape, other.rank); }

void Tensor::require_strides(std::initializer_list<Index> steps) const {
    if (role && (rank != int(steps.size()) || !steps_as(*this, steps.begin()))) {
        refuse(*this, "should have the strides " + listed(steps.begin(), steps.size()));
    }
}

void Tensor::require_dense() const {
    if (!is_dense()) refuse(*this, "should be dense");
}

void Tensor::require_dense_rows() const {
    if (role && shape[rank - 1] > 1 && strides[rank - 1] != 1) refuse(*this, "should have a last stride of 1");
}

Index Tensor::pitch(bool may_be_zero) const {
    if (!role) return 0;
    // A single pixel's stride says nothing.
    int inner = rank - 2;
    while (inner > 0 && shape[inner] == 1) --inner;
    const Index pitch = shape[inner] > 1 ? strides[inner] : shape[rank - 1];
    if (pitch < shape[rank - 1] && (pitch || !may_be_zero)) refuse(*this, "has pixels that overlap");
    require_dense_rows();
    for (Index axis = inner, step = pitch; axis >= 0; step = times(step, shape[axis--])) {
        if (shape[axis] > 1 && strides[axis] != step) refuse(*this, "has pixels that are not evenly spaced");
    }
    return pitch;
}

bool Tensor::has_layout_of(const Tensor& other) const {
    return dtype == other.dtype && offset == other.offset &&
           std::equal(shape, shape + rank, other.shape, other.shape + other.rank) && steps_as(*this, other.strides);
}

Tensor evaluate(const View& view, Index offset, const Index* dimensions, Index memory_bytes) {
    const Tensor x{view.role, {}, view.dtype, view.rank, offset, dimensions, dimensions + view.rank};
    const auto is_absurd = [](Index number) { return number < 0 || number > kLargest; };
    if (is_absurd(offset) || std::any_of(dimensions, dimensions + 2 * x.rank, is_absurd)) {
        refuse(x, "has a size, stride or offset that is negative or too large");
    }
    Index elements = 1, last = offset;
    bool empty = false;
    for (int axis = 0; axis < x.rank; ++axis) {
        empty |= !x.shape[axis];
        if (!x.shape[axis]) continue;
        elements = times(elements, x.shape[axis]);
        last += times(x.shape[axis] - 1, x.strides[axis]);
    }
    if (empty && view.use != Use::any && !view.may_be_empty) refuse(x, "is empty");
    if (!empty && (last + 1) * bytes_of(x.dtype) > memory_bytes) {
        refuse(x, "at offset " + std::to_string(offset) + ", is out of the bounds of its " +
                      std::to_string(memory_bytes) + " bytes");
    }
    // This also keeps a few bytes from being the result of endless work.
    if (!empty && view.use == Use::write && elements > last - offset + 1) refuse(x, "has elements that overlap");
    return x;
}

}  // namespace normopt::runtime
