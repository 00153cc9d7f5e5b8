// The functions of `pointwise` that no other kernel needs. Each takes all of float32, and treats inf and NaN as torch
// does.
#pragma once

#include <cmath>

#include "activations.h"

namespace normopt {

template <class Function, class... Vectors>
NORMOPT_INLINE Floats each_lane(Function function, Vectors... x) {
    Floats y{};
    for (int i = 0; i < kLanes; ++i) y[i] = function(x[i]...);
    return y;
}

NORMOPT_INLINE bool all_lanes(Ints mask) {
    int all = -1;
    for (int i = 0; i < kLanes; ++i) all &= mask[i];
    return all;
}

NORMOPT_INLINE Floats with_sign_of(Floats x, Floats size) { return Floats(Bits(size) | (Bits(x) & 0x80000000u)); }

NORMOPT_INLINE Floats square_root(Floats x) {
    return each_lane([](float value) { return std::sqrt(value); }, x);
}

NORMOPT_INLINE Floats hyperbolic_tangent(Floats x) {
    const Floats series = x * polynomial(x * x, 1.0f, -1.0f / 3, 2.0f / 15, -17.0f / 315, 62.0f / 2835);
    return abs(x) < 0.3f ? series : 1.0f - 2.0f / (1.0f + exp2(x * (2 * kLog2E)));
}

// Halves go to the even neighbour.
NORMOPT_INLINE Floats nearest_whole(Floats x) {
    return abs(x) < 0x1p23f ? with_sign_of(x, abs(x) + 0x1p23f - 0x1p23f) : x;
}

NORMOPT_INLINE Floats rounded_down(Floats x) {
    const Floats nearest = nearest_whole(x);
    return nearest > x ? nearest - 1.0f : nearest;
}

NORMOPT_INLINE Floats truncated(Floats x) { return with_sign_of(x, rounded_down(abs(x))); }

NORMOPT_INLINE Floats logarithm(Floats x) {
    const Floats special = x == 0.0f ? broadcast(-INFINITY) : x < 0.0f ? broadcast(NAN) : x;
    return ((x > 0.0f) & (x < INFINITY)) ? log2(abs(x)) * 0.693147181f : special;
}

// The quotient takes back what rounding the sum has lost.
NORMOPT_INLINE Floats logarithm_of_one_plus(Floats x) {
    const Floats sum = x + 1.0f;
    return ((sum == 1.0f) | (x == INFINITY)) ? x : logarithm(sum) * (x > -1.0f ? x / (sum - 1.0f) : broadcast(1.0f));
}

NORMOPT_INLINE Floats exponential_less_one(Floats x) {
    const Floats series =
        x * polynomial(x, 1.0f, 1.0f / 2, 1.0f / 6, 1.0f / 24, 1.0f / 120, 1.0f / 720, 1.0f / 5040, 1.0f / 40320);
    return abs(x) < 0.5f ? series : full_exp2(x * kLog2E) - 1.0f;
}

NORMOPT_INLINE Floats error_function(Floats x) {
    const Floats series =
        x * 1.12837917f *
        polynomial(x * x, 1.0f, -1.0f / 3, 1.0f / 10, -1.0f / 42, 1.0f / 216, -1.0f / 1320, 1.0f / 9360, -1.0f / 75600);
    const Floats left = at_most(abs(x), broadcast(6.0f)) * -1.41421356f;
    return abs(x) < 0.75f ? series : with_sign_of(x, 1.0f - 2.0f * Gelu::normal_cdf(left, Gelu::bell(left)));
}

// Whole half turns are taken away in double precision, which has the digits for angles up to a million.
template <bool cosine>
NORMOPT_INLINE Floats sine(Floats x) {
    if (!all_lanes(abs(x) < 1e6f)) return each_lane([](float a) { return cosine ? std::cos(a) : std::sin(a); }, x);
    constexpr double kPi = 3.14159265358979323846, kAhead = cosine ? 0.5 : 0;
    const Floats turns = nearest_whole(x * float(1 / kPi) + float(kAhead));
    const Floats r = each_lane([](double a, double n) { return float(a - (n - kAhead) * kPi); }, x, turns);
    const Floats y = r * polynomial(r * r, 1.0f, -1.0f / 6, 1.0f / 120, -1.0f / 5040, 1.0f / 362880, -1.0f / 39916800,
                                    1.0f / 6227020800);
    const Floats within_one = at_least(at_most(y, broadcast(1.0f)), broadcast(-1.0f));
    return x == 0.0f ? (cosine ? broadcast(1.0f) : x)
                     : Floats(Bits(within_one) ^ (Bits(__builtin_convertvector(turns, Ints)) << 31));
}

// In double precision, so that a power which float32 holds exactly, such as 3^4, comes out so.
NORMOPT_INLINE Floats power(Floats x, Floats exponent) {
    const Ints is_usual = ((x >= 0x1p-126f) & (x < INFINITY)) | ((Ints(x) == 0) & (exponent > 0.0f));
    if (!all_lanes(is_usual & (abs(exponent) < 256.0f))) return each_lane(powf, x, exponent);
    const Ints scale = (Ints(x) - Ints(broadcast(0.70710678f))) >> 23;
    const Floats mantissa = Floats(Bits(x) - (Bits(scale) << 23));  // in [sqrt(1/2), sqrt(2))
    using Wide = double __attribute__((vector_size(8 * kLanes)));
    using WideBits = std::uint64_t __attribute__((vector_size(8 * kLanes)));
    const Wide m = __builtin_convertvector(mantissa, Wide), s = (m - 1) / (m + 1), square = s * s;
    Wide atanh{};
    NORMOPT_UNROLL for (int n = 13; n > 0; n -= 2) atanh = atanh * square + 1.0 / n;
    const Wide bits =
        (atanh * s * (2 * M_LOG2E) + __builtin_convertvector(scale, Wide)) * __builtin_convertvector(exponent, Wide);
    // Adding this rounds to an integer and leaves it, with the exponent's bias, in the low bits.
    constexpr double kRounder = 0x1.8p52 + 1023;
    const Wide rounded = bits + kRounder, r = (bits - (rounded - kRounder)) * M_LN2;
    Wide series = Wide{} + 1;
    NORMOPT_UNROLL for (int n = 9; n > 0; --n) series = series * (r * (1.0 / n)) + 1;
    const Floats y = __builtin_convertvector(series * Wide(WideBits(rounded) << 52), Floats);
    const Floats rough = __builtin_convertvector(bits, Floats);
    return ((x == 0.0f) | (rough < -200.0f)) ? Floats{} : rough > 200.0f ? broadcast(INFINITY) : y;
}

// atan2. The tangent is brought into [0, 1] by symmetry, and then below tan(pi / 8) by turning it a half of that.
NORMOPT_INLINE Floats angle(Floats y, Floats x) {
    if (!all_lanes((abs(x) < 1e38f) & (abs(y) < 1e38f))) return each_lane(atan2f, y, x);
    const Floats low = at_most(abs(x), abs(y)), high = at_least(abs(x), abs(y));
    const Ints turned = low > high * 0.41421356f;
    const Floats t = (turned ? low - high : low) / (turned ? low + high : high == 0.0f ? broadcast(1.0f) : high);
    const Floats series = t * polynomial(t * t, 1.0f, -1.0f / 3, 1.0f / 5, -1.0f / 7, 1.0f / 9, -1.0f / 11, 1.0f / 13,
                                         -1.0f / 15, 1.0f / 17);
    const Floats eighth = turned ? series + float(M_PI_4) : series;
    const Floats quarter = abs(y) > abs(x) ? float(M_PI_2) - eighth : eighth;
    return with_sign_of(y, by_sign(x, float(M_PI) - quarter, quarter));
}

// With the sign of a. A double holds the product exactly while the quotient is small, and the C library is slow.
NORMOPT_INLINE Floats truncated_remainder(Floats a, Floats b) {
    if (!all_lanes((abs(a / b) < 0x1p22f) & (abs(b) < INFINITY))) return each_lane(fmodf, a, b);
    return with_sign_of(a, abs(each_lane([](double x, double y) { return float(x - int(x / y) * y); }, a, b)));
}

// With the sign of b, as Python's `%`.
NORMOPT_INLINE Floats floored_remainder(Floats a, Floats b) {
    const Floats rest = truncated_remainder(a, b);
    return ((rest != 0.0f) & ((rest < 0.0f) ^ (b < 0.0f))) ? rest + b : rest;
}

// Python's `//`, which is not the floor of the rounded quotient: 1 // 0.1 is 9.
NORMOPT_INLINE Floats floored_quotient(Floats a, Floats b) {
    const Floats rest = truncated_remainder(a, b), toward_zero = nearest_whole((a - rest) / b);
    const Floats whole = ((rest != 0.0f) & ((rest < 0.0f) ^ (b < 0.0f))) ? toward_zero - 1.0f : toward_zero;
    return b == 0.0f ? a / b : whole == 0.0f ? with_sign_of(a / b, Floats{}) : whole;
}

}  // namespace normopt
