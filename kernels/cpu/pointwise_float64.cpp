// `pointwise` in double precision, for the dtypes that models seldom compute in. It is plain rather than fast.
#include <algorithm>
#include <cmath>

#include "narrow_kernels.h"
#include "parallel.h"

namespace normopt {
namespace {

constexpr Index kBlock = 256;

// Calls body with a pointer to the tensor's elements.
template <class Body>
void with_elements(ValueType type, Index address, Body body) {
    const auto as = [&](auto element) { body(reinterpret_cast<decltype(element)*>(address)); };
    switch (type) {
        case ValueType::float32:
            return as(float{});
        case ValueType::uint8:
            return as(std::uint8_t{});
        case ValueType::int32:
            return as(std::int32_t{});
        case ValueType::int64:
            return as(std::int64_t{});
        case ValueType::int8:
            return as(std::int8_t{});
        case ValueType::int16:
            return as(std::int16_t{});
        case ValueType::float16:
            return as(Half{});
        case ValueType::bfloat16:
            return as(BFloat16{});
        case ValueType::float64:
            return as(double{});
    }
}

template <class T>
void read_block(const T* from, Index step, double* to, Index count) {
    if constexpr (std::is_arithmetic_v<T>) {
        with_count<1>(step, [&](auto step) {
            for (Index i = 0; i < count; ++i) to[i] = from[i * step];
        });
    } else {
        T dense[kBlock];
        float floats[kBlock];
        for (Index i = 0; step != 1 && i < count; ++i) dense[i] = from[i * step];
        convert(step == 1 ? from : dense, floats, count), read_block(floats, 1, to, count);
    }
}

template <class T>
void write_block(const double* from, T* to, Index step, Index count) {
    if constexpr (std::is_integral_v<T>) {
        for (Index i = 0; i < count; ++i) {
            if (!(std::abs(from[i]) < 0x1p53)) throw Declined{kInexactInteger};
            to[i * step] = T(std::int64_t(from[i]));
        }
    } else if constexpr (std::is_floating_point_v<T>) {
        with_count<1>(step, [&](auto step) {
            for (Index i = 0; i < count; ++i) to[i * step] = from[i];
        });
    } else {
        T dense[kBlock];
        float floats[kBlock];
        write_block(from, floats, 1, count), convert(floats, step == 1 ? to : dense, count);
        for (Index i = 0; step != 1 && i < count; ++i) to[i * step] = dense[i];
    }
}

double floored_remainder(double a, double b) {
    const double rest = std::fmod(a, b);
    return rest && (rest < 0) != (b < 0) ? rest + b : rest;
}

double floored_quotient(double a, double b) {
    const double rest = std::fmod(a, b), whole = std::nearbyint((a - rest) / b) - (rest && (rest < 0) != (b < 0));
    return !b ? a / b : whole ? whole : std::copysign(0.0, a / b);
}

double activated(Activation act, double x) {
    switch (act) {
        case Activation::relu:
            return std::max(x, 0.0);
        case Activation::relu6:
            return std::clamp(x, 0.0, 6.0);
        case Activation::silu:
            return x / (1 + std::exp(-x));
        case Activation::gelu:
            return x / 2 * std::erfc(-x * M_SQRT1_2);
        case Activation::hardswish:
            return x * std::clamp(x + 3, 0.0, 6.0) / 6;
        case Activation::gelu_tanh:
            return x / 2 * (1 + std::tanh(std::sqrt(M_2_PI) * (x + 0.044715 * x * x * x)));
        default:
            return x;
    }
}

void perform(const Index* instruction, const double* blocks, double* y, Index count) {
    const auto argument = [&](int n) { return blocks + instruction[n] * kBlock; };
    const double *a = argument(1), *b = Operation(instruction[0]) == Operation::activation ? a : argument(2),
                 *c = argument(3);
#define NORMOPT_EACH(name, formula)                       \
    case Operation::name:                                 \
        for (Index i = 0; i < count; ++i) y[i] = formula; \
        return;
    switch (Operation(instruction[0])) {
        NORMOPT_EACH(copy, a[i])
        NORMOPT_EACH(add, a[i] + b[i])
        NORMOPT_EACH(sub, a[i] - b[i])
        NORMOPT_EACH(mul, a[i] * b[i])
        NORMOPT_EACH(div, a[i] / b[i])
        NORMOPT_EACH(mul_add, a[i] * b[i] + c[i])
        NORMOPT_EACH(at_least, std::max(a[i], b[i]))
        NORMOPT_EACH(at_most, std::min(a[i], b[i]))
        NORMOPT_EACH(abs, std::abs(a[i]))
        NORMOPT_EACH(sqrt, std::sqrt(a[i]))
        NORMOPT_EACH(exp, std::exp(a[i]))
        NORMOPT_EACH(sigmoid, 1 / (1 + std::exp(-a[i])))
        NORMOPT_EACH(tanh, std::tanh(a[i]))
        NORMOPT_EACH(log, std::log(a[i]))
        NORMOPT_EACH(log1p, std::log1p(a[i]))
        NORMOPT_EACH(expm1, std::expm1(a[i]))
        NORMOPT_EACH(erf, std::erf(a[i]))
        NORMOPT_EACH(sin, std::sin(a[i]))
        NORMOPT_EACH(cos, std::cos(a[i]))
        NORMOPT_EACH(floor, std::floor(a[i]))
        NORMOPT_EACH(round, std::nearbyint(a[i]))
        NORMOPT_EACH(trunc, std::trunc(a[i]))
        NORMOPT_EACH(whole, std::abs(a[i]) < 0x1p53 ? std::trunc(a[i]) + 0.0 : throw Declined{kInexactInteger})
        NORMOPT_EACH(pow, std::pow(a[i], b[i]))
        NORMOPT_EACH(atan2, std::atan2(a[i], b[i]))
        NORMOPT_EACH(remainder, floored_remainder(a[i], b[i]))
        NORMOPT_EACH(floor_divide, floored_quotient(a[i], b[i]))
        NORMOPT_EACH(less, a[i] < b[i])
        NORMOPT_EACH(less_equal, a[i] <= b[i])
        NORMOPT_EACH(equal, a[i] == b[i])
        NORMOPT_EACH(where, a[i] ? b[i] : c[i])
        NORMOPT_EACH(activation, activated(Activation(instruction[2]), a[i]))
    }
#undef NORMOPT_EACH
}

}  // namespace

void pointwise_float64(const std::vector<Index>& sizes, const std::vector<Index>& tensors,
                       const std::vector<ValueType>& types, const std::vector<Index>& code, int threads) {
    const Index rank = sizes.size(), inputs = types.size() - 1, instructions = code.size() / 4;
    const Index across = ceil_div(sizes.back(), kBlock);
    Index rows = 1;
    for (Index axis = 0; axis < rank - 1; ++axis) rows *= sizes[axis];
    parallel_for(rows * across, rows * sizes.back(), threads, [&](Index begin, Index end) {
        std::vector<double> blocks((inputs + instructions) * kBlock);
        for (Index task = begin; task < end; ++task) {
            const Index column = task % across * kBlock, count = std::min(kBlock, sizes.back() - column);
            const auto visit = [&](Index t, auto body) {
                const Index* const strides = &tensors[t * (rank + 1) + 1];
                Index offset = column * strides[rank - 1];
                for (Index axis = rank - 2, rest = task / across; axis >= 0; rest /= sizes[axis--]) {
                    offset += rest % sizes[axis] * strides[axis];
                }
                with_elements(types[t], strides[-1], [&](auto* data) { body(data + offset, strides[rank - 1]); });
            };
            double* block = blocks.data();
            for (Index t = 0; t < inputs; ++t, block += kBlock) {
                visit(t, [&](auto* from, Index step) { read_block(from, step, block, count); });
            }
            for (Index i = 0; i < instructions; ++i, block += kBlock)
                perform(&code[4 * i], blocks.data(), block, count);
            visit(inputs, [&](auto* to, Index step) { write_block(block - kBlock, to, step, count); });
        }
    });
}

}  // namespace normopt
