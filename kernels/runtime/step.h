// What a kernel's adapter works with. An adapter has three stages, each a function that returns the next:
//
//   Binder adapter(Fields&)    once: reads the step's fields, and throws `Malformed`
//   Call binder(const Bound&)  for each shape: checks all that the kernel assumes, and throws `Refused`
//   void call(const Frame&)    for each run: calls the kernel
#pragma once

#include <array>
#include <functional>

#include "filter.h"

namespace normopt::runtime {

class Program;

// A view of the program, or none.
struct Operand {
    explicit operator bool() const { return view >= 0; }

    int view = -1, rank = 0;
    Scalar dtype = Scalar::float32;
};

// The program's sizes and views at one shape.
struct Bound {
    Index operator[](Size size) const { return sizes[size.slot]; }
    Tensor operator[](Operand operand) const { return operand ? tensors[operand.view] : Tensor{}; }

    std::vector<Index> sizes, dimensions;
    std::vector<Tensor> tensors;
};

struct Frame;
using Host = std::function<void(Index id, const std::vector<Tensor>& operands, const Frame&)>;

// The kernels, the memory and the threads of one run.
struct Frame {
    // Null for an operand that is absent.
    template <class T = float>
    T* at(const Tensor& x) const {
        return reinterpret_cast<T*>(regions[x.address.region] + x.address.bytes);
    }

    const Kernels& kernels;
    const std::uintptr_t* regions;
    int threads;
    const Host& host;
};

using Call = std::function<void(const Frame&)>;
using Binder = std::function<Call(const Bound&)>;

// From `least` to `most` axes.
struct Ranks {
    Ranks(int rank) : least(rank), most(rank) {}
    Ranks(int least, int most) : least(least), most(most) {}

    int least, most;
};
constexpr int kMostAxes = 64;

// One step's entry in the table. Names must be string literals.
class Fields {
public:
    using Dtypes = std::initializer_list<Scalar>;  // none means float32

    Fields(Program& program, const Value& entry) : program_(program), entry_(entry) {}

    // Null if it is absent.
    const Value& operator[](const char* name);
    Fields nested(const char* name) { return {program_, (*this)[name]}; }

    Operand input(const char* name, Ranks ranks, Dtypes dtypes = {});
    Operand optional(const char* name, Ranks ranks, Dtypes dtypes = {});
    Operand output(const char* name, Ranks ranks, Dtypes dtypes = {});
    std::vector<Operand> inputs(const char* name, Ranks ranks, Dtypes dtypes = {});
    std::vector<Operand> host_views(const char* name);

    Size size(const Value& value);
    std::array<Size, 2> pair(const char* name);
    bool flag(const char* name);
    double number(const char* name);
    Activation activation(const char* name);
    const Filter& filter(const char* name);
    const Kernels& kernels() const;

    // A field that no adapter reads would be a later version's, and the step would be wrong without it.
    void require_all_read() const;

    bool may_be_empty = false;  // the views that are read from now on

private:
    Operand operand(const Value& value, const char* name, Use use, Ranks ranks, Dtypes dtypes);

    Program& program_;
    const Value& entry_;
    std::vector<std::string_view> read_;
};

constexpr const char* kActivations[] = {"none", "relu", "relu6", "silu", "gelu", "hardswish", "gelu_tanh"};

inline void require(bool holds, const char* otherwise) {
    if (!holds) throw Refused(otherwise);
}

// That of box_adapters.cpp.
Binder adapt_roi_align(Fields&);
// Those of layer_adapters.cpp.
Binder adapt_conv(Fields&), adapt_group_norm(Fields&), adapt_narrow_conv(Fields&);

// Those of more_adapters.cpp.
Binder adapt_arange(Fields&), adapt_cumsum(Fields&), adapt_lstm(Fields&), adapt_take(Fields&), adapt_top_k(Fields&),
    adapt_variance(Fields&), adapt_gru(Fields&), adapt_check(Fields&);

// Those of index_adapters.cpp.
Binder adapt_argmax_pool(Fields&), adapt_put(Fields&), adapt_sample(Fields&);

// Runs the first stage of the adapter for the kernel that the step names.
Binder adapt(Fields& fields);

}  // namespace normopt::runtime
