// What a pointwise convolution does to its input as it reads it, so that this never goes through memory: a
// squeeze-and-excite gate, or a BatchNorm and an activation that no earlier layer could take.
#pragma once

#include "kernels.h"

namespace normopt {

// act(x * scale + shift), for each channel.
struct Prologue {
    explicit operator bool() const { return scale; }

    // Writes dense rows, from the pixel `first` of x on.
    void apply(const float* x, Index pitch, Index first, Index rows, Index channels, float* to) const;

    const float *scale = nullptr, *shift = nullptr;  // the second may be null
    Index pixels = 0;                                // that share a row of `scale`
    Index origin = 0;                                // how many of those come before x
    Activation act = Activation::none;
};

}  // namespace normopt
