// The transforms of Winograd's F(4x4, 3x3), and their transposes, which give the gradient of the weights.
#pragma once

#include "elements.h"

namespace normopt::winograd {

// The polynomials are evaluated at 0, ±kA, ±kB and infinity. These round several times less than ±1 and ±2.
constexpr float kA = 0.625f, kB = 1.5f, kA2 = kA * kA, kB2 = kB * kB;
constexpr Index kPoints = 6, kPatch = 4;
constexpr float kOver0 = 1 / (kA2 * kB2), kOverA = 1 / (2 * kA2 * (kA2 - kB2)), kOverB = 1 / (2 * kB2 * (kB2 - kA2));
// Between the planes of a scratch array, so that they do not all fall into one set of the cache.
constexpr Index kSkew = 16;

NORMOPT_INLINE void transform_input(Floats (&d)[kPoints]) {
    const Floats even_a = d[4] - kB2 * d[2], odd_a = d[3] - kB2 * d[1];
    const Floats even_b = d[4] - kA2 * d[2], odd_b = d[3] - kA2 * d[1];
    d[0] = kA2 * kB2 * d[0] - (kA2 + kB2) * d[2] + d[4];
    d[5] = kA2 * kB2 * d[1] - (kA2 + kB2) * d[3] + d[5];
    d[1] = even_a + kA * odd_a;
    d[2] = even_a - kA * odd_a;
    d[3] = even_b + kB * odd_b;
    d[4] = even_b - kB * odd_b;
}

NORMOPT_INLINE Floats transform_weight(int point, Floats g0, Floats g1, Floats g2) {
    constexpr float kAt[] = {0, kA, -kA, kB, -kB};
    return point == 0 ? g0 : point == 5 ? g2 : g0 + kAt[point] * kAt[point] * g2 + kAt[point] * g1;
}

// Leaves the outputs in the first four. The interpolation's denominators are applied here, where they cost least.
NORMOPT_INLINE void transform_output(Floats (&m)[kPoints]) {
    const Floats even_a = m[1] + m[2], odd_a = m[1] - m[2], even_b = m[3] + m[4], odd_b = m[3] - m[4];
    m[0] = kOver0 * m[0] + kOverA * even_a + kOverB * even_b;
    m[1] = kOverA * kA * odd_a + kOverB * kB * odd_b;
    m[2] = kOverA * kA2 * even_a + kOverB * kB2 * even_b;
    m[3] = m[5] + kOverA * kA2 * kA * odd_a + kOverB * kB2 * kB * odd_b;
}

// Takes the first four.
NORMOPT_INLINE void transform_output_transposed(Floats (&y)[kPoints]) {
    const Floats even_a = kOverA * y[0] + kOverA * kA2 * y[2], odd_a = kOverA * kA * y[1] + kOverA * kA2 * kA * y[3];
    const Floats even_b = kOverB * y[0] + kOverB * kB2 * y[2], odd_b = kOverB * kB * y[1] + kOverB * kB2 * kB * y[3];
    y[0] *= kOver0, y[5] = y[3];
    y[1] = even_a + odd_a, y[2] = even_a - odd_a, y[3] = even_b + odd_b, y[4] = even_b - odd_b;
}

// Leaves the taps in the first three.
NORMOPT_INLINE void transform_weight_transposed(Floats (&m)[kPoints]) {
    const Floats even_a = m[1] + m[2], odd_a = m[1] - m[2], even_b = m[3] + m[4], odd_b = m[3] - m[4];
    m[0] += even_a + even_b;
    m[1] = kA * odd_a + kB * odd_b;
    m[2] = m[5] + kA2 * even_a + kB2 * even_b;
}

// Transforms the columns and then the rows of a square, from get(row, column) to put(row, column, value).
template <int inputs, int outputs, void transform(Floats (&)[kPoints]), class Get, class Put>
NORMOPT_INLINE void in_both_directions(Get get, Put put) {
    Floats half[outputs][inputs], d[kPoints];
    for (int j = 0; j < inputs; ++j) {
        NORMOPT_UNROLL for (int i = 0; i < inputs; ++i) d[i] = get(i, j);
        transform(d);
        NORMOPT_UNROLL for (int i = 0; i < outputs; ++i) half[i][j] = d[i];
    }
    for (int i = 0; i < outputs; ++i) {
        NORMOPT_UNROLL for (int j = 0; j < inputs; ++j) d[j] = half[i][j];
        transform(d);
        NORMOPT_UNROLL for (int j = 0; j < outputs; ++j) put(i, j, d[j]);
    }
}

// Where the kernel has several frames, those of a sample follow on each other, since they share transformed inputs.
struct Patch {
    Patch(const ConvShape& s, Index index) {
        const Index across = ceil_div(s.out_width, kPatch), down = ceil_div(s.out_height, kPatch);
        const Index frames = s.kernel_frames > 1 ? s.out_frames : 1, place = index / frames;
        image = place / across / down * frames + index % frames;
        row = place / across % down * kPatch;
        column = place % across * kPatch;
    }

    static Index count(const ConvShape& s) {
        return s.out_images() * ceil_div(s.out_height, kPatch) * ceil_div(s.out_width, kPatch);
    }

    Index image, row, column;
};

}  // namespace normopt::winograd
