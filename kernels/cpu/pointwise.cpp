// Interprets a formula a block of points at a time, so that what lies between its operations stays in the first-level
// cache. With one `copy`, it is also every permutation, slice and concatenation.
#include <algorithm>
#include <cmath>

#include "activations.h"
#include "buffer.h"
#include "gather.h"
#include "parallel.h"

namespace normopt {
namespace {

constexpr Index kBlockFloats = 1024, kTransposedColumns = 32;

// A block's worth of values.
struct Plane {
    float* data;
    Index pitch;
};

NORMOPT_INLINE Floats square_root(Floats x) {
    for (int i = 0; i < kLanes; ++i) x[i] = std::sqrt(x[i]);
    return x;
}

NORMOPT_INLINE Floats hyperbolic_tangent(Floats x) {
    const Floats series = x * polynomial(x * x, 1.0f, -1.0f / 3, 2.0f / 15, -17.0f / 315, 62.0f / 2835);
    return abs(x) < 0.3f ? series : 1.0f - 2.0f / (1.0f + exp2(x * (2 * kLog2E)));
}

template <class Function, class... Planes>
NORMOPT_INLINE void apply(Index rows, Index columns, Plane y, Function function, Planes... x) {
    if (y.pitch == columns && (... && (x.pitch == columns))) columns *= rows, rows = 1;
    for (Index r = 0; r < rows; ++r) {
        for_vectors(columns, [&](Index c, auto lanes) NORMOPT_INLINE_LAMBDA {
            store(y.data + r * y.pitch + c, function(load(x.data + r * x.pitch + c, lanes)...), lanes);
        });
    }
}

void perform(const Index* instruction, const Plane* planes, Plane y, Index rows, Index columns) {
    const auto on = [&](auto function, auto... argument)
                        NORMOPT_INLINE_LAMBDA { apply(rows, columns, y, function, planes[instruction[argument]]...); };
    switch (Operation(instruction[0])) {
        case Operation::copy:
            return on([](Floats x) { return x; }, 1);
        case Operation::add:
            return on([](Floats a, Floats b) { return a + b; }, 1, 2);
        case Operation::sub:
            return on([](Floats a, Floats b) { return a - b; }, 1, 2);
        case Operation::mul:
            return on([](Floats a, Floats b) { return a * b; }, 1, 2);
        case Operation::div:
            return on([](Floats a, Floats b) { return a / b; }, 1, 2);
        case Operation::mul_add:
            return on([](Floats a, Floats b, Floats c) { return a * b + c; }, 1, 2, 3);
        case Operation::at_least:
            return on([](Floats x, Floats bound) { return at_least(x, bound); }, 1, 2);
        case Operation::at_most:
            return on([](Floats x, Floats bound) { return at_most(x, bound); }, 1, 2);
        case Operation::abs:
            return on([](Floats x) { return abs(x); }, 1);
        case Operation::sqrt:
            return on([](Floats x) { return square_root(x); }, 1);
        case Operation::exp:
            return on([](Floats x) { return full_exp2(x * kLog2E); }, 1);
        case Operation::sigmoid:
            return on([](Floats x) { return 1.0f / (1.0f + exp2(x * -kLog2E)); }, 1);
        case Operation::tanh:
            return on([](Floats x) { return hyperbolic_tangent(x); }, 1);
        case Operation::activation:
            return with_activation(Activation(instruction[2]), [&](auto function) {
                on([=](Floats x) NORMOPT_INLINE_LAMBDA { return function.forward(x); }, 1);
            });
    }
}

}  // namespace

void pointwise(const std::vector<Index>& sizes, const std::vector<Index>& tensors, const std::vector<Index>& code,
               int threads) {
    const Index rank = sizes.size(), inputs = tensors.size() / (rank + 1) - 1, instructions = code.size() / 4;
    const auto stride = [&](Index tensor, Index axis) { return tensors[tensor * (rank + 1) + 1 + axis]; };
    const Index all_rows = sizes[rank - 2], all_columns = sizes[rank - 1];
    bool transposes = false;
    for (Index t = 0; t < inputs; ++t) transposes |= stride(t, rank - 2) == 1 && stride(t, rank - 1) > 1;
    const Index width = std::min(all_columns, transposes ? kTransposedColumns : kBlockFloats);
    const Index height = kBlockFloats / round_up(width, kLanes), pitch = round_up(width, kLanes);
    const Index across = ceil_div(all_columns, width), down = ceil_div(all_rows, height);
    Index blocks = across * down;
    for (Index axis = 0; axis < rank - 2; ++axis) blocks *= sizes[axis];

    parallel_for(blocks, blocks * std::min(height, all_rows) * width, threads, [&](Index begin, Index end) {
        const Buffer scratch((inputs + instructions) * kBlockFloats);
        std::vector<Plane> planes(inputs + instructions);
        std::vector<float*> starts(inputs + 1), gathered(inputs);
        const auto own = [&](Index i) { return Plane{scratch.data() + i * kBlockFloats, pitch}; };
        for (Index block = begin; block < end; ++block) {
            const Index column = block % across * width, row = block / across % down * height;
            const Index columns = std::min(width, all_columns - column), rows = std::min(height, all_rows - row);
            for (Index t = 0; t <= inputs; ++t) {
                starts[t] = reinterpret_cast<float*>(tensors[t * (rank + 1)]) + row * stride(t, rank - 2) +
                            column * stride(t, rank - 1);
            }
            for (Index axis = rank - 3, rest = block / across / down; axis >= 0; rest /= sizes[axis--]) {
                for (Index t = 0; t <= inputs; ++t) starts[t] += rest % sizes[axis] * stride(t, axis);
            }
            for (Index t = 0; t < inputs; ++t) {
                const Index from_pitch = stride(t, rank - 2), step = stride(t, rank - 1);
                planes[t] = step == 1 ? Plane{starts[t], from_pitch} : own(t);
                const bool scalar = !from_pitch && !step;  // fills the block once, for as long as it is the same one
                if (step != 1 && !(scalar && gathered[t] == starts[t])) {
                    gather(starts[t], from_pitch, step, planes[t].data, pitch, scalar ? height : rows,
                           scalar ? width : columns);
                    gathered[t] = starts[t];
                }
            }
            const Plane y{starts[inputs], stride(inputs, rank - 2)};
            const Index y_step = stride(inputs, rank - 1);
            for (Index i = 0; i < instructions; ++i) {
                planes[inputs + i] = i + 1 == instructions && y_step == 1 ? y : own(inputs + i);
                perform(&code[4 * i], planes.data(), planes[inputs + i], rows, columns);
            }
            for (Index r = 0; y_step != 1 && r < rows; ++r) {
                const float* result = planes.back().data + r * pitch;
                for (Index c = 0; c < columns; ++c) y.data[r * y.pitch + c * y_step] = result[c];
            }
        }
    });
}

}  // namespace normopt
