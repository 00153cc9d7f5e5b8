#pragma once

#include "epilogue.h"

namespace normopt {

// GroupNorm of a dense float32 [batch, pixels, channels], through an epilogue whose bias is the norm's. y may be x. The
// weight may be null. So may `moments`, which has what `Meter::read` gives for each sample, or a NaN where it has not.
void pixel_norm(const float* x, Epilogue out, Index batch, Index pixels, Index channels, Index groups,
                const float* weight, double eps, const double* moments, int threads);

}  // namespace normopt
