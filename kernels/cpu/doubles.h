// Vectors in double precision, for long sums.
#pragma once

#include "elements.h"

namespace normopt {

// As many doubles as Floats has lanes.
struct Doubles {
    HalfOfDoubles low, high;
};

NORMOPT_INLINE Doubles operator+(Doubles a, Doubles b) { return {a.low + b.low, a.high + b.high}; }
NORMOPT_INLINE Doubles operator-(Doubles a, Doubles b) { return {a.low - b.low, a.high - b.high}; }
NORMOPT_INLINE Doubles operator*(Doubles a, Doubles b) { return {a.low * b.low, a.high * b.high}; }
NORMOPT_INLINE void operator+=(Doubles& a, Doubles b) { a = a + b; }

NORMOPT_INLINE Doubles load(const double* from) {
    return {read<HalfOfDoubles>(from, Full{}), read<HalfOfDoubles>(from + kLanes / 2, Full{})};
}
NORMOPT_INLINE void store(double* to, Doubles x) {
    write(to, x.low, Full{});
    write(to + kLanes / 2, x.high, Full{});
}

NORMOPT_INLINE Doubles widen(Floats x) {
#if defined(__AVX512F__)
    return {_mm512_cvtps_pd(_mm512_castps512_ps256(x)), _mm512_cvtps_pd(_mm512_extractf32x8_ps(x, 1))};
#elif defined(__AVX2__)
    return {_mm256_cvtps_pd(_mm256_castps256_ps128(x)), _mm256_cvtps_pd(_mm256_extractf128_ps(x, 1))};
#elif defined(NORMOPT_NEON)
    return {vcvt_f64_f32(vget_low_f32(x)), vcvt_high_f64_f32(x)};
#else
    using Four = double __attribute__((vector_size(32)));
    const Four wide = __builtin_convertvector(x, Four);
    return {HalfOfDoubles{wide[0], wide[1]}, HalfOfDoubles{wide[2], wide[3]}};
#endif
}

NORMOPT_INLINE Doubles widen(Doubles x) { return x; }

template <class T, class Lanes = Full>
NORMOPT_INLINE Doubles load_wide(const T* from, Lanes lanes = {}) {
    return widen(load(from, lanes));
}

// Converting each half straight from memory saves a shuffle.
#if defined(__AVX512F__)
NORMOPT_INLINE Doubles load_wide(const float* from, Full = {}) {
    return {_mm512_cvtps_pd(_mm256_loadu_ps(from)), _mm512_cvtps_pd(_mm256_loadu_ps(from + 8))};
}
#elif defined(__AVX2__)
NORMOPT_INLINE Doubles load_wide(const float* from, Full = {}) {
    return {_mm256_cvtps_pd(_mm_loadu_ps(from)), _mm256_cvtps_pd(_mm_loadu_ps(from + 4))};
}
#endif

NORMOPT_INLINE double total(Doubles x) {
    const HalfOfDoubles v = x.low + x.high;
#if defined(__AVX512F__)
    return _mm512_reduce_add_pd(v);
#elif defined(__AVX2__)
    return (v[0] + v[2]) + (v[1] + v[3]);
#else
    return v[0] + v[1];
#endif
}

}  // namespace normopt
