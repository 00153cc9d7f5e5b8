// Interprets a formula a block of points at a time, so that what lies between its operations stays in the first-level
// cache. With one `copy`, it is also every permutation, slice and concatenation.
#include <algorithm>
#include <cmath>

#include "buffer.h"
#include "functions.h"
#include "gather.h"
#include "narrow_kernels.h"
#include "parallel.h"

namespace normopt {
namespace {

constexpr Index kBlockFloats = 1024, kTransposedColumns = 32;

// A block's worth of values.
struct Plane {
    float* data;
    Index pitch;
};

// Calls body with a pointer to the tensor's integers.
template <class Body>
void with_integers(ValueType type, void* data, Body body) {
    if (type == ValueType::uint8) return body(static_cast<std::uint8_t*>(data));
    if (type == ValueType::int32) return body(static_cast<std::int32_t*>(data));
    body(static_cast<std::int64_t*>(data));
}

void read_integers(ValueType type, void* data, Index pitch, Index step, Plane to, Index rows, Index columns) {
    with_integers(type, data, [&](const auto* from) {
        with_count<1, 3>(step, [&](auto step) {
            for (Index r = 0; r < rows; ++r) {
                float* __restrict out = to.data + r * to.pitch;
                for (Index c = 0; c < columns; ++c) out[c] = from[r * pitch + c * step];
            }
        });
    });
}

// A formula ends in `whole` or a comparison. The bounds only keep the conversion defined for one that does not.
void write_integers(Plane from, ValueType type, void* data, Index pitch, Index step, Index rows, Index columns) {
    with_integers(type, data, [=](auto* to) {
        with_count<1>(step, [=](auto step) {
            for (Index r = 0; r < rows; ++r) {
                const float* __restrict in = from.data + r * from.pitch;
                for (Index c = 0; c < columns; ++c) {
                    to[r * pitch + c * step] = std::int32_t(std::min(0x1p24f, std::max(-0x1p24f, in[c])));
                }
            }
        });
    });
}

NORMOPT_INLINE Floats as_number(Ints mask) { return mask ? broadcast(1.0f) : Floats{}; }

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
        case Operation::log:
            return on([](Floats x) { return logarithm(x); }, 1);
        case Operation::log1p:
            return on([](Floats x) { return logarithm_of_one_plus(x); }, 1);
        case Operation::expm1:
            return on([](Floats x) { return exponential_less_one(x); }, 1);
        case Operation::erf:
            return on([](Floats x) { return error_function(x); }, 1);
        case Operation::sin:
            return on([](Floats x) { return sine<false>(x); }, 1);
        case Operation::cos:
            return on([](Floats x) { return sine<true>(x); }, 1);
        case Operation::floor:
            return on([](Floats x) { return rounded_down(x); }, 1);
        case Operation::round:
            return on([](Floats x) { return nearest_whole(x); }, 1);
        case Operation::trunc:
            return on([](Floats x) { return truncated(x); }, 1);
        case Operation::whole: {
            Ints exact = ~Ints{};
            on([&](Floats x) { return exact &= abs(x) < 0x1p24f, truncated(x) + 0.0f; }, 1);
            if (!all_lanes(exact)) throw Declined{kInexactInteger};
            return;
        }
        case Operation::pow:
            return on([](Floats a, Floats b) { return power(a, b); }, 1, 2);
        case Operation::atan2:
            return on([](Floats a, Floats b) { return angle(a, b); }, 1, 2);
        case Operation::remainder:
            return on([](Floats a, Floats b) { return floored_remainder(a, b); }, 1, 2);
        case Operation::floor_divide:
            return on([](Floats a, Floats b) { return floored_quotient(a, b); }, 1, 2);
        case Operation::less:
            return on([](Floats a, Floats b) { return as_number(a < b); }, 1, 2);
        case Operation::less_equal:
            return on([](Floats a, Floats b) { return as_number(a <= b); }, 1, 2);
        case Operation::equal:
            return on([](Floats a, Floats b) { return as_number(a == b); }, 1, 2);
        case Operation::where:
            return on([](Floats test, Floats a, Floats b) { return test != 0.0f ? a : b; }, 1, 2, 3);
        case Operation::activation:
            return with_activation(Activation(instruction[2]), [&](auto function) {
                on([=](Floats x) NORMOPT_INLINE_LAMBDA { return function.forward(x); }, 1);
            });
    }
}

// For rows that are too short to fill a vector or a block, as of points, boxes or colours. A block is then a run along
// several axes, and a table says where each tensor has its values. Returns whether it took the job.
bool by_tables(const std::vector<Index>& sizes, const std::vector<Index>& tensors, const std::vector<ValueType>& types,
               const std::vector<Index>& code, int threads) {
    const Index rank = sizes.size(), count = types.size(), inputs = count - 1, instructions = code.size() / 4;
    const auto stride = [&](Index tensor, Index axis) { return tensors[tensor * (rank + 1) + 1 + axis]; };
    Index cut = rank - 1, inner = 1, blocks = 1;
    while (cut && inner * sizes[cut] <= kBlockFloats / 4) inner *= sizes[cut--];
    for (Index axis = 0; axis < cut; ++axis) blocks *= sizes[axis];
    const Index chunk = std::min(sizes[cut], kBlockFloats / inner), chunks = ceil_div(sizes[cut], chunk);
    const bool is_short = sizes[rank - 1] < 8 || (rank > 2 && sizes[rank - 2] * sizes[rank - 1] <= 128 &&
                                                  (sizes[rank - 1] < 32 || stride(0, rank - 1) > 1));
    if (!is_short || blocks * sizes[cut] * inner < 4 * kBlockFloats) return false;
    if (types[inputs] != ValueType::float32) return false;

    std::vector<std::int32_t> tables(count * kBlockFloats);
    std::vector<char> is_dense(count);
    for (Index t = 0; t < count; ++t) {
        is_dense[t] = types[t] == ValueType::float32;
        std::int32_t* const table = &tables[t * kBlockFloats];
        for (Index axis = rank - 1, done = 1; axis >= cut; --axis) {
            const Index size = axis == cut ? chunk : sizes[axis], step = size > 1 ? stride(t, axis) : done;
            if (table[done - 1] + (size - 1) * step > INT32_MAX) return false;
            for (Index i = done; i < size * done; ++i) table[i] = table[i - done] + step;
            is_dense[t] &= step == done, done *= size;
        }
    }
    parallel_for(blocks * chunks, blocks * sizes[cut] * inner, threads, [&](Index begin, Index end) {
        const Buffer scratch((inputs + instructions) * kBlockFloats);
        std::vector<Plane> planes(inputs + instructions);
        std::vector<Index> held(inputs, -1);
        const auto own = [&](Index i) { return Plane{scratch.data() + i * kBlockFloats, 0}; };
        for (Index block = begin; block < end; ++block) {
            const Index first = block % chunks * chunk, columns = std::min(chunk, sizes[cut] - first) * inner;
            const auto start = [&](Index t) {
                Index offset = first * stride(t, cut);
                for (Index axis = cut - 1, rest = block / chunks; axis >= 0; rest /= sizes[axis--]) {
                    offset += rest % sizes[axis] * stride(t, axis);
                }
                return offset;
            };
            const auto floats = [&](Index t) { return reinterpret_cast<float*>(tensors[t * (rank + 1)]); };
            for (Index t = 0; t < inputs; ++t) {
                const Index offset = start(t);
                planes[t] = is_dense[t] ? Plane{floats(t) + offset, 0} : own(t);
                if (is_dense[t] || held[t] == offset) continue;
                const std::int32_t* const table = &tables[t * kBlockFloats];
                if (types[t] == ValueType::float32) {
                    for_vectors(columns, [&](Index c, auto lanes) NORMOPT_INLINE_LAMBDA {
                        const Ints offsets = Ints(pad(read<Floats>(table + c, Full{}), Floats{}, lanes));
                        store(planes[t].data + c, gathered(floats(t) + offset, offsets));
                    });
                } else {
                    with_integers(types[t], reinterpret_cast<void*>(tensors[t * (rank + 1)]), [&](const auto* from) {
                        for (Index c = 0; c < columns; ++c) planes[t].data[c] = from[offset + table[c]];
                    });
                }
                held[t] = columns == chunk * inner ? offset : -1;
            }
            float* const y = floats(inputs) + start(inputs);
            for (Index i = 0; i < instructions; ++i) {
                planes[inputs + i] = i + 1 == instructions && is_dense[inputs] ? Plane{y, 0} : own(inputs + i);
                perform(&code[4 * i], planes.data(), planes[inputs + i], 1, columns);
            }
            const float* const result = planes.back().data;
            const std::int32_t* const places = &tables[inputs * kBlockFloats];
            for (Index c = 0; result != y && c < columns; ++c) y[places[c]] = result[c];
        }
    });
    return true;
}

}  // namespace

void pointwise(const std::vector<Index>& sizes, const std::vector<Index>& tensors, const std::vector<ValueType>& types,
               const std::vector<Index>& code, int threads) {
    if (by_tables(sizes, tensors, types, code, threads)) return;
    const Index rank = sizes.size(), inputs = tensors.size() / (rank + 1) - 1, instructions = code.size() / 4;
    const auto stride = [&](Index tensor, Index axis) { return tensors[tensor * (rank + 1) + 1 + axis]; };
    const auto bytes = [&](Index t) { return types[t] == ValueType::uint8 ? 1 : types[t] == ValueType::int64 ? 8 : 4; };
    const Index all_rows = sizes[rank - 2], all_columns = sizes[rank - 1];
    bool transposes = false;
    for (Index t = 0; t < inputs; ++t)
        transposes |= all_rows > 3 && stride(t, rank - 2) == 1 && stride(t, rank - 1) > 1;
    const bool only_transposes = transposes && inputs == 1 && instructions == 1 && code[0] == Index(Operation::copy) &&
                                 types[0] == ValueType::float32 && types[1] == types[0] && stride(1, rank - 1) == 1;
    const Index width = std::min(all_columns, transposes ? kTransposedColumns : kBlockFloats);
    const Index height = kBlockFloats / round_up(width, kLanes), pitch = round_up(width, kLanes);
    const Index across = ceil_div(all_columns, width), down = ceil_div(all_rows, height);
    Index blocks = across * down;
    for (Index axis = 0; axis < rank - 2; ++axis) blocks *= sizes[axis];

    parallel_for(blocks, blocks * std::min(height, all_rows) * width, threads, [&](Index begin, Index end) {
        const Buffer scratch((inputs + instructions) * kBlockFloats);
        std::vector<Plane> planes(inputs + instructions);
        std::vector<char*> starts(inputs + 1), gathered(inputs);
        const auto own = [&](Index i) { return Plane{scratch.data() + i * kBlockFloats, pitch}; };
        for (Index block = begin; block < end; ++block) {
            const Index column = block % across * width, row = block / across % down * height;
            const Index columns = std::min(width, all_columns - column), rows = std::min(height, all_rows - row);
            for (Index t = 0; t <= inputs; ++t) {
                starts[t] = reinterpret_cast<char*>(tensors[t * (rank + 1)]) +
                            (row * stride(t, rank - 2) + column * stride(t, rank - 1)) * bytes(t);
            }
            for (Index axis = rank - 3, rest = block / across / down; axis >= 0; rest /= sizes[axis--]) {
                for (Index t = 0; t <= inputs; ++t) starts[t] += rest % sizes[axis] * stride(t, axis) * bytes(t);
            }
            if (only_transposes) {
                gather(reinterpret_cast<float*>(starts[0]), 1, stride(0, rank - 1), reinterpret_cast<float*>(starts[1]),
                       stride(1, rank - 2), rows, columns);
                continue;
            }
            for (Index t = 0; t < inputs; ++t) {
                const Index from_pitch = stride(t, rank - 2), step = stride(t, rank - 1);
                float* const floats = types[t] == ValueType::float32 ? reinterpret_cast<float*>(starts[t]) : nullptr;
                planes[t] = floats && step == 1 ? Plane{floats, from_pitch} : own(t);
                const bool scalar = !from_pitch && !step;  // fills the block once, for as long as it is the same one
                if ((floats && step == 1) || (scalar && gathered[t] == starts[t])) continue;
                const Index tall = scalar ? height : rows, wide = scalar ? width : columns;
                floats ? gather(floats, from_pitch, step, planes[t].data, pitch, tall, wide)
                       : read_integers(types[t], starts[t], from_pitch, step, planes[t], tall, wide);
                gathered[t] = starts[t];
            }
            const bool floats = types[inputs] == ValueType::float32;
            const Plane y{floats ? reinterpret_cast<float*>(starts[inputs]) : nullptr, stride(inputs, rank - 2)};
            const Index y_step = stride(inputs, rank - 1);
            for (Index i = 0; i < instructions; ++i) {
                planes[inputs + i] = i + 1 == instructions && floats && y_step == 1 ? y : own(inputs + i);
                perform(&code[4 * i], planes.data(), planes[inputs + i], rows, columns);
            }
            if (!floats) write_integers(planes.back(), types[inputs], starts[inputs], y.pitch, y_step, rows, columns);
            for (Index r = 0; floats && y_step != 1 && r < rows; ++r) {
                const float* result = planes.back().data + r * pitch;
                for (Index c = 0; c < columns; ++c) y.data[r * y.pitch + c * y_step] = result[c];
            }
        }
    });
}

}  // namespace normopt
