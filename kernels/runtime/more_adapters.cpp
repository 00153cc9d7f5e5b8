// The adapters for indices, statistics and recurrence. As in adapters.cpp, each checks all that its kernel assumes.
#include <algorithm>
#include <cmath>

#include "step.h"

namespace normopt::runtime {

Binder adapt_arange(Fields& f) {
    const Operand output = f.output("y", 1, {Scalar::int64});
    const Size first = within("start", [&] { return f.size(f["start"]); });
    const Index step = within("step", [&] { return f["step"].integer(-kLargest, kLargest); });
    return [=](const Bound& at) -> Call {
        const Tensor y = at[output];
        const Index start = at[first];
        y.require_dense();
        require(-kLargest <= start && start <= kLargest, "the start is out of range");
        times(y.shape[0], std::abs(step));
        return [=](const Frame& run) {
            for (Index i = 0; i < y.shape[0]; ++i) run.at<Index>(y)[i] = start + i * step;
        };
    };
}

Binder adapt_check(Fields& f) {
    const Operand input = f.input("x", 1, {Scalar::boolean}), output = f.output("y", 1, {Scalar::boolean});
    const std::string text = within("text", [&] { return f["text"].text(); });
    return [=](const Bound& at) -> Call {
        const Tensor x = at[input], y = at[output];
        x.require_shape({1}), y.require_shape({1});
        return [=](const Frame& run) {
            if (!(*run.at<std::uint8_t>(y) = *run.at<std::uint8_t>(x))) throw Refused(text);
        };
    };
}

Binder adapt_take(Fields& f) {
    const Operand output = f.output("y", {1, kMostAxes / 2},
                                    {Scalar::float32, Scalar::boolean, Scalar::uint8, Scalar::int8, Scalar::int16,
                                     Scalar::int32, Scalar::int64, Scalar::float16, Scalar::bfloat16, Scalar::float64});
    const std::vector<Operand> indices = f.inputs("indices", output.rank, {Scalar::int64});
    if (indices.size() > kMostAxes / 2) throw Malformed("there are too many indices");
    const Operand input = f.input("x", output.rank + int(indices.size()), {output.dtype});
    const bool wraps = f.flag("wraps");
    return [=](const Bound& at) -> Call {
        const Tensor x = at[input], y = at[output];
        std::vector<Index> x_strides;
        for (int axis = 0; axis < y.rank; ++axis) {
            require(x.shape[axis] == 1 || x.shape[axis] == y.shape[axis], "x does not broadcast to y");
            x_strides.push_back(x.shape[axis] == 1 ? 0 : x.strides[axis]);
        }
        std::vector<Tensor> places;
        for (const Operand index : indices) places.emplace_back(at[index]).require_shape_of(y);
        return [=, sizes = std::vector<Index>(y.shape, y.shape + y.rank)](const Frame& run) {
            std::vector<Lookup> lookups;
            for (const Tensor& index : places) {
                const Index axis = y.rank + lookups.size();
                lookups.push_back({run.at<Index>(index), index.strides, x.shape[axis], x.strides[axis]});
            }
            run.kernels.take(sizes, run.at<void>(x), x_strides.data(), lookups, run.at<void>(y), y.strides,
                             bytes_of(y.dtype), wraps, run.threads);
        };
    };
}

Binder adapt_top_k(Fields& f) {
    const Operand input = f.input("x", 3), output = f.output("y", 3, {Scalar::int64});
    const bool largest = f.flag("largest"), nan_first = f.flag("nan_first");
    static constexpr const char* kTies[] = {"stable", "sort", "topk", "unsorted_topk"};
    const auto ties = Ties(f["ties"].is_null() ? 0 : within("ties", [&] { return f["ties"].choice(kTies); }));
    return [=](const Bound& at) -> Call {
        const Tensor x = at[input], y = at[output];
        x.require_dense(), y.require_dense({x.shape[0], y.shape[1], x.shape[2]});
        require(y.shape[1] <= x.shape[1] && x.shape[1] <= INT32_MAX, "there are too few terms, or too many");
        return [=](const Frame& run) {
            run.kernels.top_k(run.at(x), run.at<Index>(y), x.shape[0], x.shape[1], x.shape[2], y.shape[1], largest,
                              nan_first, ties, run.threads);
        };
    };
}

Binder adapt_variance(Fields& f) {
    const Operand input = f.input("x", 3), output = f.output("y", 2);
    const double correction = f.number("correction");
    const bool root = f.flag("root");
    return [=](const Bound& at) -> Call {
        const Tensor x = at[input], y = at[output];
        x.require_dense(), y.require_dense({x.shape[0], x.shape[2]});
        const bool last_is_reduced = x.shape[2] == 1;
        return [=, sizes = std::vector<Index>(x.shape, x.shape + 3 - last_is_reduced)](const Frame& run) {
            run.kernels.variance(DType::float32, run.at(x), run.at(y), nullptr, sizes, last_is_reduced, correction,
                                 root, run.threads);
        };
    };
}

Binder adapt_cumsum(Fields& f) {
    const Operand input = f.input("x", 3), output = f.output("y", 3);
    const bool products = !f["products"].is_null() && f.flag("products");
    return [=](const Bound& at) -> Call {
        const Tensor x = at[input], y = at[output];
        y.require_shape_of(x), x.require_dense(), y.require_dense();
        return [=](const Frame& run) {
            run.kernels.cumsum(run.at(x), run.at(y), x.shape[0], x.shape[1], x.shape[2], products, run.threads);
        };
    };
}

Binder adapt_gru(Fields& f) {
    const Filter& filter = f.filter("filter");
    const Operand input = f.input("x", 3), first_hidden = f.input("hidden", 2), shift = f.optional("bias", 1);
    const Operand output = f.output("y", 3);
    const bool reverse = f.flag("reverse");
    const ConvShape s = filter.shape;
    const bool is_linear = s.taps() == 1 && Phase::count(s) == 1;
    if (filter.dtype != Scalar::float32 || !is_linear || s.groups != 1 || s.out_channels != 3 * s.channels) {
        throw Malformed("the filter is not a float32 matrix with three outputs for each input");
    }
    return [=, &filter](const Bound& at) -> Call {
        const Tensor x = at[input], hidden = at[first_hidden], bias = at[shift], y = at[output];
        const Index steps = x.shape[0], batch = x.shape[1];
        x.require_dense({steps, batch, s.out_channels}), y.require_dense({steps, batch, s.channels});
        hidden.require_dense({batch, s.channels}), bias.require_dense({s.out_channels});
        times(batch + 64, filter.weight_bytes(), Index(1) << 56);
        return [=, &filter](const Frame& run) {
            run.kernels.gru(filter.packs[0].convolution(run.threads), run.at(bias), run.at(x), run.at(hidden),
                            run.at(y), steps, batch, reverse);
        };
    };
}

Binder adapt_lstm(Fields& f) {
    const Filter& filter = f.filter("filter");
    const Operand input = f.input("x", 3), first_hidden = f.input("hidden", 2), first_cell = f.input("cell", 2);
    const Operand output = f.output("y", 3), final_cell = f.output("last_cell", 2);
    const bool reverse = f.flag("reverse");
    const ConvShape s = filter.shape;
    const bool is_linear = s.taps() == 1 && Phase::count(s) == 1;
    if (filter.dtype != Scalar::float32 || !is_linear || s.groups != 1 || s.out_channels != 4 * s.channels) {
        throw Malformed("the filter is not a float32 matrix with four outputs for each input");
    }
    return [=, &filter](const Bound& at) -> Call {
        const Tensor x = at[input], hidden = at[first_hidden], cell = at[first_cell];
        const Tensor y = at[output], last_cell = at[final_cell];
        const Index steps = x.shape[0], batch = x.shape[1];
        x.require_dense({steps, batch, s.out_channels}), y.require_dense({steps, batch, s.channels});
        for (const Tensor& state : {hidden, cell, last_cell}) state.require_dense({batch, s.channels});
        times(batch + 64, filter.weight_bytes(), Index(1) << 56);
        return [=, &filter](const Frame& run) {
            run.kernels.lstm(filter.packs[0].convolution(run.threads), run.at(x), run.at(hidden), run.at(cell),
                             run.at(y), run.at(last_cell), steps, batch, reverse);
        };
    };
}

}  // namespace normopt::runtime
