// From a step of the table to a call of its kernel; step.h explains the three stages. A kernel trusts its arguments, so
// its adapter must check all that it assumes beyond each view lying inside its memory.
#include <algorithm>
#include <cmath>

#include "step.h"
#include "taps.h"

namespace normopt::runtime {
namespace {

const Ranks kMatrices{2, kMostAxes};

Binder adapt_max_pool(Fields& f) {
    const Operand input = f.input("x", 4, {Scalar::float32, Scalar::uint8, Scalar::bfloat16});
    const Operand output = f.output("y", 4, {input.dtype});
    const auto window = f.pair("window"), stride = f.pair("stride"), padding = f.pair("padding");
    return [=](const Bound& at) -> Call {
        const Tensor x = at[input], y = at[output];
        const Index channels = x.shape[3];
        y.require_shape({x.shape[0], y.shape[1], y.shape[2], channels});
        for (int axis : {0, 1}) {
            const Index size = at[window[axis]], step = at[stride[axis]], before = at[padding[axis]];
            require(0 <= before && before < size && size <= kLargest && 0 < step && step <= kLargest,
                    "the window, stride or padding is out of range");
            require(times(y.shape[1 + axis] - 1, step) - before < x.shape[1 + axis], "a window lies outside the image");
        }
        const ConvShape s{x.shape[0], x.shape[1], x.shape[2],     channels,       y.shape[1],    y.shape[2],
                          channels,   channels,   at[window[0]],  at[window[1]],  at[stride[0]], at[stride[1]],
                          1,          1,          at[padding[0]], at[padding[1]], x.pitch(),     0,
                          y.pitch()};
        return [=](const Frame& run) {
            if (x.dtype == Scalar::float32) return run.kernels.max_pool(s, run.at(x), run.at(y), run.threads);
            run.kernels.narrow_max_pool(s, element_of(x.dtype), run.at<void>(x), run.at<void>(y), run.threads);
        };
    };
}

// Appends the four numbers of an instruction, whose arguments may be any of the `known` values before it.
void add_instruction(std::vector<Index>& code, const Value& instruction, Index known) {
    struct Kind {
        const char* name;
        Operation operation;
        std::size_t arguments;
    };
    constexpr Kind kKinds[] = {
        {"copy", Operation::copy, 1},
        {"add", Operation::add, 2},
        {"sub", Operation::sub, 2},
        {"mul", Operation::mul, 2},
        {"div", Operation::div, 2},
        {"mul_add", Operation::mul_add, 3},
        {"at_least", Operation::at_least, 2},
        {"at_most", Operation::at_most, 2},
        {"abs", Operation::abs, 1},
        {"sqrt", Operation::sqrt, 1},
        {"exp", Operation::exp, 1},
        {"sigmoid", Operation::sigmoid, 1},
        {"tanh", Operation::tanh, 1},
        {"log", Operation::log, 1},
        {"log1p", Operation::log1p, 1},
        {"expm1", Operation::expm1, 1},
        {"erf", Operation::erf, 1},
        {"sin", Operation::sin, 1},
        {"cos", Operation::cos, 1},
        {"floor", Operation::floor, 1},
        {"round", Operation::round, 1},
        {"trunc", Operation::trunc, 1},
        {"whole", Operation::whole, 1},
        {"pow", Operation::pow, 2},
        {"atan2", Operation::atan2, 2},
        {"remainder", Operation::remainder, 2},
        {"floor_divide", Operation::floor_divide, 2},
        {"less", Operation::less, 2},
        {"less_equal", Operation::less_equal, 2},
        {"equal", Operation::equal, 2},
        {"where", Operation::where, 3},
    };
    if (instruction.list().empty()) throw Malformed("an instruction is empty");
    const Value& name = instruction.list()[0];
    const auto* found = std::find_if(kKinds, std::end(kKinds), [&](Kind kind) { return name.text() == kind.name; });
    const Kind kind = found == std::end(kKinds) ? Kind{"", Operation::activation, 1} : *found;
    Index numbers[4] = {Index(kind.operation)};
    if (kind.operation == Operation::activation) numbers[2] = name.choice(kActivations);
    const auto& parts = instruction.list(1 + kind.arguments);
    for (std::size_t i = 1; i < parts.size(); ++i) numbers[i] = parts[i].integer(0, known - 1);
    code.insert(code.end(), numbers, numbers + 4);
}

template <bool in_float64>
Binder adapt_pointwise(Fields& f) {
    f.may_be_empty = true;  // as a padding is, at some sizes
    // In the order of `ValueType`, but that a bool is a byte.
    const Fields::Dtypes usual{Scalar::float32, Scalar::uint8, Scalar::int32, Scalar::int64, Scalar::boolean};
    const Fields::Dtypes all{Scalar::float32, Scalar::uint8,   Scalar::int32,    Scalar::int64,   Scalar::int8,
                             Scalar::int16,   Scalar::float16, Scalar::bfloat16, Scalar::float64, Scalar::boolean};
    const Fields::Dtypes dtypes = in_float64 ? all : usual;
    const Operand output = f.output("y", kMatrices, dtypes);
    std::vector<Operand> operands = f.inputs("inputs", output.rank, dtypes);
    std::vector<Index> code;
    within("code", [&] {
        for (const Value& entry : f["code"].list()) add_instruction(code, entry, operands.size() + code.size() / 4);
        if (code.empty()) throw Malformed("there is no instruction");
    });
    operands.push_back(output);
    std::vector<ValueType> types;
    for (const Operand x : operands) {
        const Scalar dtype = x.dtype == Scalar::boolean ? Scalar::uint8 : x.dtype;
        types.push_back(ValueType(std::find(dtypes.begin(), dtypes.end(), dtype) - dtypes.begin()));
    }
    return [=](const Bound& at) -> Call {
        const Tensor y = at[output];
        if (std::count(y.shape, y.shape + y.rank, 0)) return [](const Frame&) {};
        std::vector<Tensor> tensors;
        std::vector<Index> layouts;
        tensors.reserve(operands.size()), layouts.reserve(operands.size() * (y.rank + 1));
        for (const Operand operand : operands) {
            const Tensor& x = tensors.emplace_back(at[operand]);
            x.require_shape_of(y);
            layouts.push_back(0);
            layouts.insert(layouts.end(), x.strides, x.strides + x.rank);
        }
        return [sizes = std::vector<Index>(y.shape, y.shape + y.rank), tensors = std::move(tensors),
                layouts = std::move(layouts), &types, &code](const Frame& run) {
            std::vector<Index> placed = layouts;
            for (std::size_t i = 0; i < tensors.size(); ++i) {
                placed[i * (sizes.size() + 1)] = reinterpret_cast<Index>(run.at(tensors[i]));
            }
            (in_float64 ? run.kernels.pointwise_float64 : run.kernels.pointwise)(sizes, placed, types, code,
                                                                                 run.threads);
        };
    };
}

void require_rows(const Tensor& x, const Tensor& y) {
    y.require_shape_of(x), x.require_dense_rows(), y.require_dense_rows();
}

Binder adapt_layer_norm(Fields& f) {
    const Operand input = f.input("x", 2), output = f.output("y", 2);
    const Operand gain = f.optional("weight", 1), shift = f.optional("bias", 1);
    const float eps = f.number("eps");
    const bool centre = f.flag("centre");
    return [=](const Bound& at) -> Call {
        const Tensor x = at[input], y = at[output], weight = at[gain], bias = at[shift];
        require_rows(x, y), weight.require_dense({x.shape[1]}), bias.require_dense({x.shape[1]});
        return [=](const Frame& run) {
            run.kernels.layer_norm(run.at(x), run.at(y), x.shape[0], x.shape[1], x.strides[0], y.strides[0],
                                   run.at(weight), run.at(bias), eps, centre, run.threads);
        };
    };
}

Binder adapt_softmax(Fields& f) {
    const Operand input = f.input("x", 2), output = f.output("y", 2);
    return [=](const Bound& at) -> Call {
        const Tensor x = at[input], y = at[output];
        require_rows(x, y);
        return [=](const Frame& run) {
            run.kernels.softmax(run.at(x), run.at(y), x.shape[0], x.shape[1], x.strides[0], y.strides[0], run.threads);
        };
    };
}

Binder adapt_reduce(Fields& f) {
    enum { kSum, kMean, kMax, kMin };
    static constexpr const char* kNames[] = {"sum", "mean", "max", "min"};
    const Operand input = f.input("x", 3), output = f.output("y", 2);
    const int operation = within("operation", [&] { return f["operation"].choice(kNames); });
    return [=](const Bound& at) -> Call {
        const Tensor x = at[input], y = at[output];
        x.require_dense(), y.require_dense({x.shape[0], x.shape[2]});
        return [=](const Frame& run) {
            (operation < kMax ? run.kernels.reduce : run.kernels.reduce_extreme)(
                run.at(x), run.at(y), x.shape[0], x.shape[1], x.shape[2], operation == kMean || operation == kMax,
                run.threads);
        };
    };
}

// A view [*batch, rows, columns].
struct Stack : Tensor {
    explicit Stack(const Tensor& x) : Tensor(x) {
        if (x) rows = shape[rank - 2], columns = shape[rank - 1];
        for (int axis = 0; axis < rank - 2; ++axis) batch *= shape[axis];
    }

    void require_sizes(Index items, Index height, Index width) const {
        if (role && (batch != items || rows != height || columns != width)) {
            throw Refused(role + (" should be " + std::to_string(items)) + " matrices of " + std::to_string(height) +
                          " by " + std::to_string(width));
        }
    }

    Matrices in(const Frame& run) const {
        if (!role) return {};
        return {run.at(*this), rank - 2, shape, strides, rows, columns, strides[rank - 2], strides[rank - 1]};
    }

    Index batch = 1, rows = 0, columns = 0;
};

Binder adapt_matmul(Fields& f) {
    const Operand left = f.input("a", kMatrices), right = f.input("b", kMatrices), output = f.output("y", kMatrices);
    return [=](const Bound& at) -> Call {
        const Stack a(at[left]), b(at[right]), y(at[output]);
        a.require_sizes(y.batch, y.rows, b.rows), b.require_sizes(y.batch, a.columns, y.columns);
        a.require_dense_rows(), y.require_dense_rows();
        times(y.batch * y.rows * y.columns, a.columns, Index(1) << 56);
        return [=](const Frame& run) { run.kernels.matmul(a.in(run), b.in(run), y.in(run), y.batch, run.threads); };
    };
}

Binder adapt_attention(Fields& f) {
    const Operand query = f.input("q", kMatrices), key = f.input("k", kMatrices), value = f.input("v", kMatrices);
    const Operand added = f.optional("bias", kMatrices), output = f.output("y", kMatrices);
    const float scale = f.number("scale");
    const bool safe = f.flag("safe"), bf16 = !f["bf16"].is_null() && f.flag("bf16");
    // Processors with AMX multiply pairs no faster than floats.
    const Operands halves =
        bf16 && choose_microkernel(f.kernels(), Scalar::bfloat16).name == "bf16" ? Operands::pairs : Operands::rounded;
    return [=](const Bound& at) -> Call {
        const Stack q(at[query]), k(at[key]), v(at[value]), bias(at[added]), y(at[output]);
        q.require_sizes(y.batch, y.rows, k.rows), k.require_sizes(y.batch, q.columns, v.rows);
        v.require_sizes(y.batch, k.columns, y.columns), bias.require_sizes(y.batch, y.rows, k.columns);
        q.require_dense_rows(), bias.require_dense_rows(), y.require_dense_rows();
        times(y.batch * y.rows, k.columns, Index(1) << 56);
        return [=](const Frame& run) {
            run.kernels.attention(q.in(run), k.in(run), v.in(run), bias.in(run), y.in(run), y.batch, scale, safe,
                                  bf16 ? halves : Operands::floats, run.threads);
        };
    };
}

Binder adapt_resample(Fields& f) {
    const Operand input = f.input("x", 4), output = f.output("y", 4);
    const AxisMap down_map(f, "down"), across_map(f, "across");
    return [=](const Bound& at) -> Call {
        const Tensor x = at[input], y = at[output];
        y.require_shape({x.shape[0], y.shape[1], y.shape[2], x.shape[3]});
        const Index x_pitch = x.pitch(), y_pitch = y.pitch(), sides = y.shape[1] + y.shape[2];
        return [=, down = down_map.taps(at, x.shape[1], y.shape[1], sides),
                across = across_map.taps(at, x.shape[2], y.shape[2], sides)](const Frame& run) {
            run.kernels.resample(run.at(x), run.at(y), x.shape[0], x.shape[1], x.shape[2], x.shape[3], y.shape[1],
                                 y.shape[2], x_pitch, y_pitch, down.taps(), across.taps(), run.threads);
        };
    };
}

Binder adapt_host(Fields& f) {
    const Index id = within("id", [&] { return f["id"].integer(); });
    const std::vector<Operand> views = f.host_views("views");
    return [=](const Bound& at) -> Call {
        std::vector<Tensor> operands;
        for (const Operand view : views) operands.push_back(at[view]);
        return [id, operands = std::move(operands)](const Frame& run) {
            if (!run.host) throw Malformed("the program has a host step, and was given no host");
            run.host(id, operands, run);
        };
    };
}

constexpr std::pair<std::string_view, Binder (*)(Fields&)> kAdapters[] = {
    {"arange", adapt_arange},
    {"argmax_pool", adapt_argmax_pool},
    {"attention", adapt_attention},
    {"check", adapt_check},
    {"conv", adapt_conv},
    {"cumsum", adapt_cumsum},
    {"group_norm", adapt_group_norm},
    {"gru", adapt_gru},
    {"host", adapt_host},
    {"layer_norm", adapt_layer_norm},
    {"lstm", adapt_lstm},
    {"matmul", adapt_matmul},
    {"max_pool", adapt_max_pool},
    {"narrow_conv", adapt_narrow_conv},
    {"pointwise", adapt_pointwise<false>},
    {"pointwise_float64", adapt_pointwise<true>},
    {"put", adapt_put},
    {"reduce", adapt_reduce},
    {"resample", adapt_resample},
    {"roi_align", adapt_roi_align},
    {"sample", adapt_sample},
    {"softmax", adapt_softmax},
    {"take", adapt_take},
    {"top_k", adapt_top_k},
    {"variance", adapt_variance},
};

}  // namespace

Binder adapt(Fields& fields) {
    const std::string& kernel = fields["kernel"].text();
    for (const auto& [name, adapter] : kAdapters) {
        if (name == kernel) return adapter(fields);
    }
    throw Malformed("this runtime has no such kernel");
}

}  // namespace normopt::runtime
