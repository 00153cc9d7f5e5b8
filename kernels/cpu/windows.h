// Where the rows of a convolution's product are: the input that each tap of each output pixel reads.
#pragma once

#include <vector>

#include "conv.h"
#include "product.h"

namespace normopt {

class Windows {
public:
    explicit Windows(const Conv& conv);

    // Points the product at `count` output pixels from `first` on. Returns how many such tiles in a row, of at most
    // `most`, read alike, with each pixel's input `step()` on from the one before. Calls in order cost least.
    NORMOPT_INLINE Index aim(Product& product, Index first, Index count, Index most) {
        if (!pointwise_) return aim_at_windows(product, first, count, most);
        for (int r = 0; r < count; ++r) pixels_[r] = x_ + (first + r) * s_.x_pitch;
        product.rows = pixels_, product.taps = 1, product.depth = depth_;
        return most;
    }

    Index step() const { return s_.stride_width * s_.x_pitch; }

private:
    Index aim_at_windows(Product& product, Index first, Index count, Index most);
    void enter_line();
    void advance(Index pixels);

    const ConvShape s_;
    const float* const x_;
    const bool pointwise_;
    const Index depth_;                      // of a tap
    const Index first_inside_, end_inside_;  // the columns whose windows cross neither side
    Index next_ = -1, image_ = 0, row_ = 0, column_ = 0;
    const float* pixels_[kTileRows];
    std::vector<const float*> lines_;  // of the input, for each row of each frame of the kernel; null for zeros
    std::vector<const float*> table_;
    std::vector<float> zeros_;
};

}  // namespace normopt
