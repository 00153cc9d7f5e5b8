// The kernels that read or write indices. Like those of kernels.h they trust their arguments, but no index's value.
#pragma once

#include "kernels.h"

namespace normopt {

// One indexed axis of the source.
struct Lookup {
    const Index* indices;
    const Index* strides;  // of the indices, for each axis of the grid
    Index size, step;      // of that axis of the source
};

// At each point of a grid of `sizes`, y = x[the point's own offset + the sum of index * step]. An element has `bytes`
// 1, 4 or 8. A negative index counts from the end if it `wraps`. Throws `Declined` for one that is out of range.
void take(const std::vector<Index>& sizes, const void* x, const Index* x_strides, const std::vector<Lookup>& lookups,
          void* y, const Index* y_strides, Index bytes, bool wraps, int threads);

// Sees x as [outer, terms, inner] and y as [outer, count, inner], and writes the places of the `largest` or else the
// least terms, the most extreme first. Of equal terms the earlier comes first. A NaN is larger than any number, and with
// `nan_first` it comes first among the least too, as in argmin.
void top_k(const float* x, Index* y, Index outer, Index terms, Index inner, Index count, bool largest, bool nan_first,
           int threads);

}  // namespace normopt
