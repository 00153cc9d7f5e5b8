// A transposed convolution as ordinary ones. Results that lie a stride apart meet the same taps, and make a *phase*.
#pragma once

#include <array>
#include <vector>

#include "kernels.h"

namespace normopt {

class Phase {
public:
    // They are numbered from 0 to the product of the strides.
    Phase(const ConvShape& transposed, Index number);

    static Index count(const ConvShape& s) { return s.stride_frames * s.stride_height * s.stride_width; }

    // Its own kernel, which may have no taps, with a stride of 1.
    ConvShape kernel(ConvShape transposed) const;
    // Which of the whole kernel's taps those are.
    std::vector<Index> taps(const ConvShape& transposed) const;
    // Copies its taps from a weight of [out_channels, taps, `tap_bytes`].
    std::vector<std::uint8_t> weight(const ConvShape& transposed, const void* whole, Index tap_bytes) const;
    // With the sizes of a call, whose padding is what it crops. There may be no results. `origin` gets the first's
    // pixel.
    ConvShape bound(const ConvShape& transposed, Index& origin) const;

private:
    // Its taps are `last`, `last - step`, and so on: the order in which they meet the input.
    struct Axis {
        Index residue, taps, last, step;
    };

    std::array<Axis, 3> axes_;
};

}  // namespace normopt
