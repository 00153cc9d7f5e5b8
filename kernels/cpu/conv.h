// Float32 convolution in one to three dimensions. conv.cpp chooses among the ways by the shape alone.
#pragma once

#include "epilogue.h"
#include "prologue.h"

namespace normopt {

class Meter;

// y = act(conv(x) + bias + residual), or as `out.join` says. y and the residual are channels-last.
struct Conv {
    ConvShape shape;  // with its x_pitch filled in, unless x is planar
    const float *x, *weights;
    Epilogue out;
    int threads;
    bool planar = false;     // whether x is [batch, channels, frames, height, width]
    Meter* meter = nullptr;  // if it is to see the results, which are then those of one sample
    Prologue in{};           // only if it is pointwise, has one group, and x is not planar

    // For the results from this one to the end of its line; or on to the last, unless they are a phase.
    Epilogue at(Index result, Index channel) const {
        Epilogue moved = out.at(shape.place(result), channel);
        if (shape.y_column) moved.stride *= shape.y_column, moved.residual_stride *= shape.y_column;
        return moved;
    }
};

// The weight is [out_channels, taps, channels / groups]. One packing serves every input size.
Index packed_conv_size(const ConvShape& shape);
void pack_conv_weight(const ConvShape& shape, const float* weight, float* packed, int threads);

// `winograd` allows that algorithm where it is faster. A kernel with no taps has sums of zero.
void convolve(Conv conv, bool winograd);

// The ways, and estimates of their work in multiply-adds. That is infinite for a shape that one cannot take.
void convolve_directly(const Conv& conv);
void convolve_depthwise(const Conv& conv);
void convolve_by_winograd(const Conv& conv);
void convolve_by_planes(const Conv& conv);
double direct_cost(const ConvShape& shape);
double winograd_cost(const ConvShape& shape);
double planes_cost(const ConvShape& shape, bool planar);

// What it costs threads to share a layer by its channels. Other layers are shared by their pixels, so its input and its
// results then move from one core's cache to another's, and on many processors those are far apart.
inline double moving_cycles(const ConvShape& s) { return 2.0 * s.out_pixels() * (s.channels + s.out_channels); }

bool fits_winograd(const ConvShape& shape);
void pack_depthwise(const ConvShape& shape, const float* weight, float* packed);

}  // namespace normopt
