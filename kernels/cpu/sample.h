// Reads images and volumes between their pixels, as `grid_sample` does. It trusts its arguments, but no coordinate.
#pragma once

#include "kernels.h"

namespace normopt {

// kernels/runtime/index_adapters.cpp names these.
enum class Interpolation { nearest, linear, cubic };
enum class Outside { zeros, border, reflection };
// What -1 and 1 are: the image's edges, the centres of its outermost pixels, or those numbers of pixels.
enum class Units { edges, centres, pixels };

struct Sampling {
    Interpolation interpolation;
    Outside outside;
    Units units;
    int rank;  // 2 or 3; only 2 for `cubic`
    Index batch, points, terms, channels;
    // x is [batch, *sides, channels], and an item of it spans fewer than 2^31 floats. The grid is [batch, points,
    // terms, rank], with the last side's coordinate first. The gains are [batch, points, terms], and y [batch, points,
    // channels].
    const Index *sides, *x_strides, *grid_strides, *gain_strides, *y_strides;
};

// Each point of y is the sum over its terms of gain * sample. The gains may be null. Throws `Declined` for a coordinate
// that is not finite, on which torch's own kernels disagree.
void sample(const Sampling& s, const float* x, const float* grid, const float* gains, float* y, int threads);

}  // namespace normopt
