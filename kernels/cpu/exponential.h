// Vector exponentials and logarithms, good to a few units in the last place.
#pragma once

#include <cmath>

#include "elements.h"

namespace normopt {

// The coefficients run from the constant term up.
template <class... Higher>
NORMOPT_INLINE Floats polynomial([[maybe_unused]] Floats x, float constant, Higher... higher) {
    if constexpr (sizeof...(higher) == 0) {
        return broadcast(constant);
    } else {
        return polynomial(x, higher...) * x + constant;
    }
}

// Gives 0 below 2^-126.5 and inf above 2^127.5.
NORMOPT_INLINE Floats exp2(Floats x) {
    x = at_most(at_least(x, broadcast(-127.0f)), broadcast(128.0f));
    // Adding this rounds to an integer and leaves it, with the exponent's bias, in the low bits.
    constexpr float kRounder = 0x1.8p23f + 127.0f;
    const Floats rounded = x + kRounder;
    const Floats fraction = x - (rounded - kRounder);
    // A minimax fit on [-0.5, 0.5], with relative error 2e-9.
    return Floats(Bits(rounded) << 23) * polynomial(fraction, 1.0f, 0.693147203f, 0.240226479f, 0.055503326f,
                                                    0.00961843737f, 0.00133988237f, 0.000153532366f);
}

// Over all of float32, from the subnormal numbers, whose logarithm is still finite, to the largest.
NORMOPT_INLINE Floats full_exp2(Floats x) {
    const Floats shift = x > 64.0f ? broadcast(32.0f) : x < -64.0f ? broadcast(-32.0f) : Floats{};
    return exp2(x - shift) * (x > 64.0f ? broadcast(0x1p32f) : x < -64.0f ? broadcast(0x1p-32f) : broadcast(1.0f));
}

template <int count, class... Higher>
NORMOPT_INLINE void polynomials(Floats (&y)[count], const Floats (&x)[count], float constant, Higher... higher) {
    if constexpr (sizeof...(higher) == 0) {
        NORMOPT_UNROLL for (Floats& value : y) value = broadcast(constant);
    } else {
        polynomials(y, x, higher...);
        in_turn(y, [&](int i) NORMOPT_INLINE_LAMBDA { return y[i] * x[i] + constant; });
    }
}

// x = 2^x + addend, with a relative error of 2e-7. Unless kSplitsExponents, x must be in [-127, 128], where the power
// is 0 and inf at the ends.
template <int count>
NORMOPT_INLINE void exp2_all(Floats (&x)[count], float addend) {
    constexpr float kRounder = 0x1.8p23f + 127.0f;
    Floats whole[count], power[count];
    if constexpr (kSplitsExponents) {
        Floats fraction[count];
        in_turn(fraction, [&](int i) NORMOPT_INLINE_LAMBDA { return above_floor(x[i]); });
        polynomials(power, fraction, 1.0f, 0.693151312f, 0.24016445f, 0.0557999139f, 0.00901702925f, 0.00186713057f);
        in_turn(x, [&](int i) NORMOPT_INLINE_LAMBDA { return times_power(power[i], x[i]) + addend; });
        return;
    }
    in_turn(whole, [&](int i) NORMOPT_INLINE_LAMBDA { return x[i] + kRounder; });
    in_turn(x, [&](int i) NORMOPT_INLINE_LAMBDA { return x[i] - (whole[i] - kRounder); });
    polynomials(power, x, 1.0f, 0.693146978f, 0.24022242f, 0.0555073375f, 0.00967151668f, 0.00132647388f);
    in_turn(x, [&](int i) NORMOPT_INLINE_LAMBDA { return Floats(Bits(whole[i]) << 23) * power[i] + addend; });
}

constexpr float kLog2E = 1.44269504f;

// For positive, finite x.
NORMOPT_INLINE Floats log2(Floats x) {
    const Ints subnormal = x < 0x1p-126f;
    const Ints bits = Ints(subnormal ? x * 0x1p24f : x);
    const Ints exponent = (bits - Ints(broadcast(0.70710678f))) >> 23;
    const Floats mantissa = Floats(Bits(bits) - (Bits(exponent) << 23));  // in [sqrt(1/2), sqrt(2))
    // ln m = 2 atanh((m - 1) / (m + 1))
    const Floats s = (mantissa - 1.0f) / (mantissa + 1.0f);
    const Floats atanh = s * polynomial(s * s, 1.0f, 1.0f / 3, 1.0f / 5, 1.0f / 7, 1.0f / 9);
    return atanh * (2 * kLog2E) + __builtin_convertvector(exponent - (subnormal & 24), Floats);
}

// For x >= 0 or NaN, and p > 0.
NORMOPT_INLINE Floats pow(Floats x, float p) { return ((x > 0.0f) & (x < INFINITY)) ? exp2(log2(x) * p) : x; }

}  // namespace normopt
