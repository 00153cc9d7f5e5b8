// Loads and stores of vectors, from and to each element type.
#pragma once

#include <cstdint>
#include <cstring>

#include "simd.h"

namespace normopt {

// Moving bits

template <class Vector, class T>
NORMOPT_INLINE Vector read(const T* from, Full) {
    Vector v;
    std::memcpy(&v, from, sizeof v);
    return v;
}

template <class Vector, class T>
NORMOPT_INLINE void write(T* to, Vector v, Full) {
    std::memcpy(to, &v, sizeof v);
}

template <class Vector, class T>
NORMOPT_INLINE Vector read(const T* from, Partial lanes) {
    // AddressSanitizer does not see masked moves, so its build copies instead.
#if defined(__AVX512F__) && !defined(__SANITIZE_ADDRESS__)
    const __mmask16 mask = (1u << lanes.count) - 1;
    if constexpr (sizeof(T) == 4) return Vector(_mm512_maskz_loadu_ps(mask, from));
    if constexpr (sizeof(T) == 2) return Vector(_mm256_maskz_loadu_epi16(mask, from));
#elif defined(__AVX2__) && !defined(__SANITIZE_ADDRESS__)
    if constexpr (sizeof(T) == 4) return Vector(_mm256_maskload_ps(from, __m256i(lane_numbers() < lanes.count)));
#endif
    Vector v{};
    for (int i = 0; i < kLanes - 1; ++i) {
        auto lane = v[0];
        if (i >= lanes.count) break;
        std::memcpy(&lane, from + i, sizeof lane);
        v[i] = lane;
    }
    return v;
}

template <class Vector, class T>
NORMOPT_INLINE void write(T* to, Vector v, Partial lanes) {
#if defined(__AVX512F__) && !defined(__SANITIZE_ADDRESS__)
    const __mmask16 mask = (1u << lanes.count) - 1;
    if constexpr (sizeof(T) == 4) _mm512_mask_storeu_ps(to, mask, __m512(v));
    if constexpr (sizeof(T) == 2) _mm256_mask_storeu_epi16(to, mask, __m256i(v));
#else
    // In pieces of fixed size: AVX2's masked store is slow on AMD.
    T values[kLanes];
    std::memcpy(values, &v, sizeof v);
    int done = 0;
    for (int piece = kLanes / 2; piece > 0; piece /= 2) {
        if (lanes.count & piece) {
            std::memcpy(to + done, values + done, piece * sizeof(T));
            done += piece;
        }
    }
#endif
}

// Converting 16-bit floats; narrowing rounds to nearest, ties to even

#if defined(__AVX512F__)
NORMOPT_INLINE Bits extend(Shorts x) { return Bits(_mm512_cvtepu16_epi32(__m256i(x))); }
NORMOPT_INLINE Shorts truncate(Bits x) { return Shorts(_mm512_cvtepi32_epi16(__m512i(x))); }
NORMOPT_INLINE Floats from_half(Shorts x) { return _mm512_cvtph_ps(__m256i(x)); }
NORMOPT_INLINE Shorts to_half(Floats x) { return Shorts(_mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT)); }
#elif defined(__AVX2__)
NORMOPT_INLINE Bits extend(Shorts x) { return Bits(_mm256_cvtepu16_epi32(__m128i(x))); }
NORMOPT_INLINE Shorts truncate(Bits x) {
    return Shorts(_mm_packus_epi32(_mm256_castsi256_si128(__m256i(x)), _mm256_extracti128_si256(__m256i(x), 1)));
}
NORMOPT_INLINE Floats from_half(Shorts x) { return _mm256_cvtph_ps(__m128i(x)); }
NORMOPT_INLINE Shorts to_half(Floats x) { return Shorts(_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT)); }
#elif defined(NORMOPT_NEON)
NORMOPT_INLINE Bits extend(Shorts x) { return vmovl_u16(x); }
NORMOPT_INLINE Shorts truncate(Bits x) { return vmovn_u32(x); }
NORMOPT_INLINE Floats from_half(Shorts x) { return vcvt_f32_f16(vreinterpret_f16_u16(x)); }
NORMOPT_INLINE Shorts to_half(Floats x) { return vreinterpret_u16_f16(vcvt_f16_f32(x)); }
#else
NORMOPT_INLINE Bits extend(Shorts x) { return __builtin_convertvector(x, Bits); }
NORMOPT_INLINE Shorts truncate(Bits x) { return __builtin_convertvector(x, Shorts); }

constexpr std::uint32_t kHalfToFloatBias = (127 - 15) << 23;

NORMOPT_INLINE Floats from_half(Shorts x) {
    const Bits bits = extend(x);
    const Ints magnitude = Ints(bits & 0x7fffu);
    const Bits normal = (Bits(magnitude) << 13) + kHalfToFloatBias;
    const Bits subnormal = Bits(__builtin_convertvector(magnitude, Floats) * 0x1p-24f);
    const Bits value = magnitude < 0x0400 ? subnormal : magnitude < 0x7c00 ? normal : normal | 0x7f800000u;
    return Floats(value | (bits & 0x8000u) << 16);
}

NORMOPT_INLINE Shorts to_half(Floats x) {
    const Floats size = abs(x);
    const Bits bits = Bits(size);
    const Bits normal = (bits - kHalfToFloatBias + 0x0fffu + (bits >> 13 & 1u)) >> 13;
    // Floats in [0.5, 1) are 2^-24 apart, as subnormal halves are, so this addition does the rounding.
    const Bits subnormal = Bits(size + 0.5f) - Bits(broadcast(0.5f));
    const Bits not_finite = size == size ? Bits{} + 0x7c00u : Bits{} + 0x7e00u;
    const Bits value = size < 0x1p-14f ? subnormal : size < 0x1p16f ? normal : not_finite;
    return truncate(value | (Bits(x) >> 16 & 0x8000u));
}
#endif

template <class Lanes = Full>
NORMOPT_INLINE Floats load(const float* from, Lanes lanes = {}) {
    return read<Floats>(from, lanes);
}
template <class Lanes = Full>
NORMOPT_INLINE Floats load(const Half* from, Lanes lanes = {}) {
    return from_half(read<Shorts>(from, lanes));
}
template <class Lanes = Full>
NORMOPT_INLINE Floats load(const BFloat16* from, Lanes lanes = {}) {
    return Floats(extend(read<Shorts>(from, lanes)) << 16);
}

template <class Lanes = Full>
NORMOPT_INLINE void store(float* to, Floats x, Lanes lanes = {}) {
    write(to, x, lanes);
}
template <class Lanes = Full>
NORMOPT_INLINE void store(Half* to, Floats x, Lanes lanes = {}) {
    write(to, to_half(x), lanes);
}
template <class Lanes = Full>
NORMOPT_INLINE void store(BFloat16* to, Floats x, Lanes lanes = {}) {
    const Bits rounded = (Bits(x) + 0x7fffu + (Bits(x) >> 16 & 1u)) >> 16;
    write(to, truncate(x == x ? rounded : Bits{} + 0x7fc0u), lanes);
}

// A store that bypasses the cache, to an address aligned to the vector. `finish_streaming` publishes such stores.
#if defined(__AVX512F__)
NORMOPT_INLINE void stream(float* to, Floats x) { _mm512_stream_ps(to, x); }
NORMOPT_INLINE void finish_streaming() { _mm_sfence(); }
#elif defined(__AVX2__)
NORMOPT_INLINE void stream(float* to, Floats x) { _mm256_stream_ps(to, x); }
NORMOPT_INLINE void finish_streaming() { _mm_sfence(); }
#else
NORMOPT_INLINE void stream(float* to, Floats x) { store(to, x); }
NORMOPT_INLINE void finish_streaming() {}
#endif

NORMOPT_INLINE float load_one(const float* from) { return *from; }
NORMOPT_INLINE void store_one(float* to, float x) { *to = x; }

template <class T>
NORMOPT_INLINE float load_one(const T* from) {
    return load(from, Partial{1})[0];
}
template <class T>
NORMOPT_INLINE void store_one(T* to, float x) {
    store(to, broadcast(x), Partial{1});
}

template <class From, class To>
inline void convert(const From* from, To* to, Index count) {
    for_vectors(count, [=](Index i, auto lanes) { store(to + i, load(from + i, lanes), lanes); });
}

}  // namespace normopt
