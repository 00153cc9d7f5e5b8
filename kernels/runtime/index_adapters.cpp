// The adapters of the kernels whose data says where they read or write. Each checks all that its kernel assumes.
#include <algorithm>
#include <cstring>

#include "step.h"

namespace normopt::runtime {
namespace {

constexpr Index kLongestSide = Index(1) << 24;

// How one axis is pooled. Without a window, it is adaptive.
struct Windows {
    Windows(Fields& outer, const char* name) {
        within(name, [&] {
            Fields f = outer.nested(name);
            if (!f["window"].is_null()) {
                window = f["window"].integer(1, kLongestSide), stride = f["stride"].integer(1, kLongestSide);
                padding = f["padding"].integer(0, kLongestSide), gap = f["dilation"].integer(1, kLongestSide);
            }
            f.require_all_read();
        });
    }

    PooledAxis along(Index size, Index count) const {
        require(size <= kLongestSide && count <= kLongestSide, "an axis is too long");
        PooledAxis axis{size, gap, {}};
        for (Index i = 0; i < count; ++i) {
            Index first = window ? i * stride - padding : i * size / count;
            const Index end =
                std::min(size, window ? first + (window - 1) * gap + 1 : ((i + 1) * size - 1) / count + 1);
            require(first < size, "a window lies outside the image");
            // A dilated window may step over the whole image. Its maximum is then minus infinity, as in torch.
            if (first < 0) first += (gap - 1 - first) / gap * gap;
            axis.spans.push_back({first, end});
        }
        return axis;
    }

    Index window = 0, stride = 1, padding = 0, gap = 1;
};

}  // namespace

Binder adapt_argmax_pool(Fields& f) {
    const Operand input = f.input("x", 5), output = f.output("y", 5), found = f.output("indices", 5, {Scalar::int64});
    const Windows deep(f, "deep"), down(f, "down"), across(f, "across");
    return [=](const Bound& at) -> Call {
        const Tensor x = at[input], y = at[output], indices = at[found];
        x.require_dense(), y.require_dense({x.shape[0], y.shape[1], y.shape[2], y.shape[3], x.shape[4]});
        indices.require_shape_of(y), indices.require_dense();
        times(x.shape[1] * x.shape[2], x.shape[3], INT32_MAX);
        const PooledAxis axes[] = {deep.along(x.shape[1], y.shape[1]), down.along(x.shape[2], y.shape[2]),
                                   across.along(x.shape[3], y.shape[3])};
        return [=](const Frame& run) {
            run.kernels.argmax_pool(run.at(x), run.at(y), run.at<Index>(indices), x.shape[0], x.shape[4], axes,
                                    run.threads);
        };
    };
}

Binder adapt_put(Fields& f) {
    static constexpr const char* kCombines[] = {"replace", "add", "mul", "max", "min"};
    // In the order of `ValueType`, but that a bool is a byte.
    const Fields::Dtypes dtypes{Scalar::float32, Scalar::uint8, Scalar::int32, Scalar::int64, Scalar::boolean};
    const Operand output = f.output("y", {1, kMostAxes}, dtypes), input = f.input("x", output.rank, {output.dtype});
    const Operand given = f.input("values", {1, kMostAxes}, {output.dtype});
    const std::vector<Operand> indices = f.inputs("indices", given.rank, {Scalar::int64});
    const auto combine = Combine(within("combine", [&] { return f["combine"].choice(kCombines); }));
    const auto type = ValueType(std::find(dtypes.begin(), dtypes.end() - 1, output.dtype) - dtypes.begin());
    if (bytes_of(output.dtype) == 1 && combine != Combine::replace) throw Malformed("bytes can only be replaced");
    const bool wraps = f.flag("wraps");
    std::vector<Index> sources;
    within("axes", [&] {
        for (const Value& axis : f["axes"].list(output.rank)) {
            sources.push_back(axis.integer(0, given.rank + indices.size() - 1));
            if (std::count(sources.begin(), sources.end(), sources.back()) > 1) throw Malformed("one occurs twice");
        }
    });
    return [=](const Bound& at) -> Call {
        const Tensor x = at[input], y = at[output], values = at[given];
        x.require_shape_of(y), x.require_dense(), y.require_dense();
        std::vector<Index> y_strides(values.rank);
        std::vector<std::pair<Tensor, int>> places;
        Index bytes = bytes_of(y.dtype);
        for (int axis = 0; axis < y.rank; bytes *= y.shape[axis++]) {
            if (const Index source = sources[axis]; source < values.rank) {
                require(values.shape[source] <= y.shape[axis], "there are more values than y has room for");
                y_strides[source] = y.strides[axis];
            } else {
                places.emplace_back(at[indices[source - values.rank]], axis).first.require_shape_of(values);
            }
        }
        return [=, sizes = std::vector<Index>(values.shape, values.shape + values.rank)](const Frame& run) {
            std::vector<Lookup> lookups;
            for (const auto& [index, axis] : places) {
                lookups.push_back({run.at<Index>(index), index.strides, y.shape[axis], y.strides[axis]});
            }
            if (run.at<void>(x) != run.at<void>(y)) std::memmove(run.at<void>(y), run.at<void>(x), bytes);
            run.kernels.put(sizes, run.at<void>(values), values.strides, lookups, run.at<void>(y), y_strides.data(),
                            y.dtype == Scalar::boolean ? ValueType::uint8 : type, combine, wraps, run.threads);
        };
    };
}

Binder adapt_sample(Fields& f) {
    static constexpr const char *kModes[] = {"nearest", "linear", "cubic"}, *kUnits[] = {"edges", "centres", "pixels"},
                                *kPaddings[] = {"zeros", "border", "reflection"};
    constexpr Index kMostTerms = 256;
    const Operand input = f.input("x", {4, 5}), places = f.input("grid", 4), factors = f.optional("gains", 3);
    const Operand output = f.output("y", 3);
    const auto mode = Interpolation(within("mode", [&] { return f["mode"].choice(kModes); }));
    const auto outside = Outside(within("padding", [&] { return f["padding"].choice(kPaddings); }));
    const auto units = Units(within("units", [&] { return f["units"].choice(kUnits); }));
    const int rank = input.rank - 2;
    if (rank == 3 && mode == Interpolation::cubic) throw Malformed("a volume cannot be sampled cubically");
    return [=](const Bound& at) -> Call {
        const Tensor x = at[input], grid = at[places], gains = at[factors], y = at[output];
        const Index batch = x.shape[0], points = grid.shape[1], terms = grid.shape[2], channels = x.shape[rank + 1];
        grid.require_shape({batch, points, terms, rank}), gains.require_shape({batch, points, terms});
        y.require_shape({batch, points, channels});
        require(terms <= kMostTerms, "there are too many terms");
        Index span = 0;
        for (int axis = 1; axis <= rank; ++axis) {
            require(x.shape[axis] <= kLongestSide, "an axis is too long");
            span += (x.shape[axis] - 1) * x.strides[axis];
        }
        require(span < INT32_MAX, "an image is too large");
        const Sampling s{mode,     outside,     units,     rank,         batch,         points,   terms,
                         channels, x.shape + 1, x.strides, grid.strides, gains.strides, y.strides};
        return [=](const Frame& run) {
            run.kernels.sample(s, run.at(x), run.at(grid), run.at(gains), run.at(y), run.threads);
        };
    };
}

}  // namespace normopt::runtime
