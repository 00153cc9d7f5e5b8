// Copying a matrix with any strides into rows of neighbouring values.
#pragma once

#include "elements.h"

namespace normopt {

// to[r * to_pitch + c] = from[r * pitch + c * step]
void gather(const float* from, Index pitch, Index step, float* to, Index to_pitch, Index rows, Index columns);

// x[offset] in each lane, and 0 for a negative one.
NORMOPT_INLINE Floats gathered(const float* x, Ints offsets) {
#if defined(__AVX512F__) && !defined(__SANITIZE_ADDRESS__)
    const __mmask16 mask = _mm512_cmpge_epi32_mask(__m512i(offsets), __m512i{});
    return _mm512_mask_i32gather_ps(Floats{}, mask, __m512i(offsets), x, 4);
#elif defined(__AVX2__) && !defined(__SANITIZE_ADDRESS__)
    return _mm256_mask_i32gather_ps(Floats{}, x, __m256i(offsets), Floats(offsets >= 0), 4);
#else
    Floats y{};
    for (int i = 0; i < kLanes; ++i) y[i] = offsets[i] < 0 ? 0 : x[offsets[i]];
    return y;
#endif
}

}  // namespace normopt
