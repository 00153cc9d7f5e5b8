// The three ways to convolve. conv.cpp chooses among them by the shape alone.
#pragma once

#include "activations.h"

namespace normopt {

struct Conv {
    ConvShape shape;
    const float *x, *weights, *bias, *residual;
    float* y;
    Activation act;
    int threads;
};

void convolve_directly(const Conv& conv);
void convolve_depthwise(const Conv& conv);
void convolve_by_winograd(const Conv& conv);
bool winograd_pays(const ConvShape& shape);

// In place, on `rows` runs of `columns` values.
void activate(float* y, Index rows, Index columns, Index stride, Activation act);

}  // namespace normopt
