#pragma once

#include <utility>

#include "elements.h"

namespace normopt {

// The lanes of a and b in turn, from lane `first` of each.
template <int first, int... lane>
NORMOPT_INLINE Floats interleave(Floats a, Floats b, std::integer_sequence<int, lane...>) {
#ifdef __clang__
    return __builtin_shufflevector(a, b, (first + lane / 2 + lane % 2 * kLanes)...);
#else
    return __builtin_shuffle(a, b, Ints{(first + lane / 2 + lane % 2 * kLanes)...});
#endif
}

// Each pass moves one bit of an element's row into its lane, and one of its lane into its row.
NORMOPT_INLINE void transpose_square(Floats (&rows)[kLanes]) {
    constexpr int kHalf = kLanes / 2;
    constexpr std::make_integer_sequence<int, kLanes> lanes;
    NORMOPT_UNROLL for (int pass = 0; pass < __builtin_ctz(kLanes); ++pass) {
        Floats mixed[kLanes];
        NORMOPT_UNROLL for (int i = 0; i < kHalf; ++i) {
            mixed[2 * i] = interleave<0>(rows[i], rows[i + kHalf], lanes);
            mixed[2 * i + 1] = interleave<kHalf>(rows[i], rows[i + kHalf], lanes);
        }
        NORMOPT_UNROLL for (int i = 0; i < kLanes; ++i) rows[i] = mixed[i];
    }
}

}  // namespace normopt
