// A strided view of a buffer or a constant: as the table gives it, and at one shape.
#pragma once

#include <initializer_list>

#include "sizes.h"

namespace normopt::runtime {

enum class Scalar {
    float32,
    uint8,
    int8,
    bfloat16,
    float16,
    boolean,
    int16,
    int32,
    int64,
    float64,
    complex64,
    complex128
};
constexpr const char* kScalars[] = {"float32", "uint8", "int8",  "bfloat16", "float16",   "bool",
                                    "int16",   "int32", "int64", "float64",  "complex64", "complex128"};

constexpr Index bytes_of(Scalar dtype) {
    constexpr Index kBytes[] = {4, 1, 1, 2, 2, 1, 2, 4, 8, 8, 8, 16};
    return kBytes[int(dtype)];
}

enum class Use {
    read,
    write,
    any,  // by the caller or a host step, which alone take empty views
};

struct View {
    const char* role;  // for messages
    Use use;
    int memory, rank;
    Scalar dtype;
    Size offset;
    std::size_t first;  // of its sizes and then its strides, in the program's `dimensions`
    bool may_be_empty = false;
};

// A region is a block of memory whose address is known only when the program runs. Region 0 starts at address 0.
struct Address {
    int region = 0;
    Index bytes = 0;
};

// A view at one shape, known to lie inside its memory. The `require` methods throw `Refused`, and pass an operand that
// is absent.
struct Tensor {
    explicit operator bool() const { return role; }

    void require_shape(std::initializer_list<Index> sizes) const;
    void require_shape_of(const Tensor& other) const;
    // Only along axes that are longer than 1.
    void require_strides(std::initializer_list<Index> steps) const;
    void require_dense() const;
    void require_dense(std::initializer_list<Index> sizes) const { require_shape(sizes), require_dense(); }
    void require_dense_rows() const;
    // Requires channels-last [N, ..., C] whose pixels are evenly spaced, and returns their distance.
    Index pitch(bool may_be_zero = false) const;

    Index elements() const;
    bool is_dense() const;
    bool has_layout_of(const Tensor& other) const;

    const char* role = nullptr;
    Address address;
    Scalar dtype = Scalar::float32;
    int rank = 0;
    Index offset = 0;
    const Index *shape = nullptr, *strides = nullptr;
};

// As "[1, 3]".
std::string listed(const Index* numbers, std::size_t count);

// `dimensions` holds the view's sizes and strides, and must outlive the result. Leaves the address to the caller.
Tensor evaluate(const View& view, Index offset, const Index* dimensions, Index memory_bytes);

}  // namespace normopt::runtime
