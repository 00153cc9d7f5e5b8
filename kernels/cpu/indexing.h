// The kernels that read or write indices. Like those of kernels.h they trust their arguments, but no index's value.
#pragma once

#include <numeric>

#include "kernels.h"

namespace normopt {

// One indexed axis of a tensor.
struct Lookup {
    const Index* indices;
    const Index* strides;  // of the indices, for each axis of the grid
    Index size, step;      // of that axis
};

inline Index offset_of(const std::vector<Index>& point, const Index* strides) {
    return std::inner_product(point.begin(), point.end(), strides, Index(0));
}

// Where `count` points lie, from this one on along the grid's last axis, by which the tensor itself moves a `step`.
// Returns what the indices add to all of them, and whether it has had to write `offsets` for each too.
std::pair<Index, bool> look_up(const std::vector<Lookup>& lookups, const std::vector<Index>& point, Index count,
                               Index step, bool wraps, Index* offsets);

// At each point of a grid of `sizes`, y = x[the point's own offset + the sum of index * step]. An element has `bytes`
// 1, 2, 4 or 8. A negative index counts from the end if it `wraps`. Throws `Declined` for one that is out of range.
void take(const std::vector<Index>& sizes, const void* x, const Index* x_strides, const std::vector<Lookup>& lookups,
          void* y, const Index* y_strides, Index bytes, bool wraps, int threads);

// kernels/runtime/index_adapters.cpp names these. A NaN is the largest and the least.
enum class Combine { replace, add, mul, max, min };

// The converse of `take`: each point's value is combined with that element of y, in the order of the grid. The types
// are those of `pointwise`, and bytes are only replaced.
void put(const std::vector<Index>& sizes, const void* values, const Index* value_strides,
         const std::vector<Lookup>& lookups, void* y, const Index* y_strides, ValueType type, Combine combine,
         bool wraps, int threads);

// In which order `top_k` gives equal terms. kernels/runtime/more_adapters.cpp names these.
enum class Ties {
    stable,
    // As in these functions of torch, since they call the same ones of the standard library.
    sort,
    topk,
    unsorted_topk,
};

// Sees x as [outer, terms, inner] and y as [outer, count, inner], and writes the places of the `largest` or else the
// least terms, the most extreme first. A NaN is larger than any number, and with `nan_first` it comes first among the
// least too, as in argmin.
void top_k(const float* x, Index* y, Index outer, Index terms, Index inner, Index count, bool largest, bool nan_first,
           Ties ties, int threads);

struct PooledAxis {
    struct Span {
        Index first, end;
    };

    Index size, gap;          // of the input, and between the taps of a window
    std::vector<Span> spans;  // for each position of the result; none is empty
};

// Max pooling of dense, channels-last volumes of fewer than 2^31 voxels. As in torch, the place of a window's maximum
// is that of its last NaN, or else of its first largest value.
void argmax_pool(const float* x, float* y, Index* places, Index batch, Index channels, const PooledAxis (&axes)[3],
                 int threads);

}  // namespace normopt
