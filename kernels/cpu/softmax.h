// What softmax and attention share.
#pragma once

#include "exponential.h"

namespace normopt {

// Writes exp(x * scale + bias - their largest), and returns the sum. The bias may be null, and y may be x. Where all
// are minus infinity, so that there is no largest to take away, the sum is 0.
template <Floats (*power_of_two)(Floats) = exp2>
inline float exponentiate(const float* x, float scale, const float* bias, float* y, Index count) {
    const Floats lowest = broadcast(-INFINITY);
    Floats most = lowest;
    for_vectors(count, [&](Index i, auto lanes) NORMOPT_INLINE_LAMBDA {
        const Floats score = bias ? load(x + i, lanes) * scale + load(bias + i, lanes) : load(x + i, lanes) * scale;
        store(y + i, score, lanes);
        most = at_least(most, pad(score, lowest, lanes));
    });
    const float top = largest(most), shift = top == -INFINITY ? 0.0f : top;
    Floats sum{};
    for_vectors(count, [&](Index i, auto lanes) NORMOPT_INLINE_LAMBDA {
        const Floats power = power_of_two((load(y + i, lanes) - shift) * kLog2E);
        store(y + i, power, lanes);
        sum += pad(power, Floats{}, lanes);
    });
    return total(sum);
}

inline void scale_row(const float* x, float factor, float* y, Index count) {
    for_vectors(count,
                [=](Index i, auto lanes) NORMOPT_INLINE_LAMBDA { store(y + i, load(x + i, lanes) * factor, lanes); });
}

}  // namespace normopt
