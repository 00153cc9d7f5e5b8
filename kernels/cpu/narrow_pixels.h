// Between floats and the narrow elements.
#pragma once

#include "narrow.h"
#include "processor.h"

namespace normopt {

// The epilogue and the conversions handle this many columns at once, and fewer more slowly.
constexpr Index kStripColumns = 4 * kLanes;

using LaneBytes = Byte __attribute__((vector_size(kLanes)));

// Keeps a product from being fused with the sum after it, so that it is rounded as on any other processor.
NORMOPT_INLINE Floats unfused(Floats x) {
#if defined(__x86_64__)
    asm("" : "+v"(x));
#elif defined(__aarch64__)
    asm("" : "+w"(x));
#endif
    return x;
}

NORMOPT_INLINE Ints load_bytes(const Byte* from, Full) {
#if defined(__AVX512F__)
    return Ints(_mm512_cvtepu8_epi32(read<__m128i>(from, Full{})));
#elif defined(__AVX2__)
    return Ints(_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(read<long long>(from, Full{}))));
#elif defined(NORMOPT_NEON)
    const uint8x8_t bytes = vreinterpret_u8_u32(vdup_n_u32(read<std::uint32_t>(from, Full{})));
    return Ints(extend(vget_low_u16(vmovl_u8(bytes))));
#else
    return __builtin_convertvector(read<LaneBytes>(from, Full{}), Ints);
#endif
}

NORMOPT_INLINE void store_bytes(Byte* to, Ints x, Full) {
#if defined(__AVX2__) && !defined(__AVX512F__)
    const __m128i shorts = __m128i(truncate(Bits(x) & 255));
    write(to, _mm_packus_epi16(shorts, shorts)[0], Full{});
#elif defined(NORMOPT_NEON)
    const uint8x16_t halves = vuzp1q_u8(uint8x16_t(x), uint8x16_t(x));
    write(to, Bits(vuzp1q_u8(halves, halves))[0], Full{});
#else
    write(to, __builtin_convertvector(x, LaneBytes), Full{});
#endif
}

#if defined(__AVX512F__) && !defined(__SANITIZE_ADDRESS__)
NORMOPT_INLINE Ints load_bytes(const Byte* from, Partial lanes) {
    return Ints(_mm512_cvtepu8_epi32(_mm_maskz_loadu_epi8((1u << lanes.count) - 1, from)));
}
NORMOPT_INLINE void store_bytes(Byte* to, Ints x, Partial lanes) {
    _mm512_mask_cvtepi32_storeu_epi8(to, (1u << lanes.count) - 1, __m512i(x));
}
#else
NORMOPT_INLINE Ints load_bytes(const Byte* from, Partial lanes) {
    Byte bytes[kLanes] = {};
    for (int i = 0; i < kLanes - 1 && i < lanes.count; ++i) bytes[i] = from[i];
    return load_bytes(bytes, Full{});
}
NORMOPT_INLINE void store_bytes(Byte* to, Ints x, Partial lanes) {
    Byte bytes[kLanes];
    store_bytes(bytes, x, Full{});
    for (int i = 0; i < kLanes - 1 && i < lanes.count; ++i) to[i] = bytes[i];
}
#endif

class ByteGrid {
public:
    explicit ByteGrid(const Pixels& pixels)
        : scale_(broadcast(pixels.scale)),
          inverse_(broadcast(pixels.scale ? 1 / pixels.scale : 0)),
          least_(broadcast(-pixels.zero_point)),
          most_(broadcast(255 - pixels.zero_point)),
          zero_(Ints{} + pixels.zero_point) {}

    // `q - zero_point` for the nearest q, and the value that it stands for. A NaN stays one.
    NORMOPT_INLINE Floats steps(Floats x) const { return shifted(x) - kRounder; }
    NORMOPT_INLINE Floats nearest(Floats x) const { return steps(x) * scale_; }

    // `from_zero` says that the zero point is 0, as it is after a ReLU.
    template <class Lanes>
    NORMOPT_INLINE Floats load_steps(const Byte* from, Lanes lanes, bool from_zero = false) const {
        return __builtin_convertvector(from_zero ? load_bytes(from, lanes) : load_bytes(from, lanes) - zero_, Floats);
    }

    template <class Lanes>
    NORMOPT_INLINE Floats load(const Byte* from, Lanes lanes, bool from_zero = false) const {
        return unfused(load_steps(from, lanes, from_zero) * scale_);
    }

    template <class Lanes>
    NORMOPT_INLINE void store(Byte* to, const Floats (&x)[1], Lanes lanes, bool = false) const {
        store_bytes(to, Ints(Bits(shifted(x[0])) + Bits(zero_)), lanes);
    }

    // Packing with saturation does the clamping. x86 packs within each 128 bits.
    NORMOPT_INLINE void store(Byte* to, const Floats (&x)[4], Full, [[maybe_unused]] bool from_zero = false) const {
#if defined(__AVX2__)
#if defined(__AVX512F__)
#define NORMOPT_WIDE(name) _mm512_##name
#else
#define NORMOPT_WIDE(name) _mm256_##name
#endif
        const auto steps = [&](int i) { return NORMOPT_WIDE(cvtps_epi32)(at_most(x[i] * inverse_, most_)); };
        const auto shorts = [&](int i) NORMOPT_INLINE_LAMBDA {
            const auto both = NORMOPT_WIDE(packs_epi32)(steps(i), steps(i + 1));
            return from_zero ? both : NORMOPT_WIDE(adds_epi16)(both, decltype(both)(zero_ | zero_ << 16));
        };
        const auto packed = NORMOPT_WIDE(packus_epi16)(shorts(0), shorts(2));
#undef NORMOPT_WIDE
#if defined(__AVX512F__)
        const __m512i order = _mm512_setr_epi32(0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15);
        write(to, _mm512_permutexvar_epi32(order, packed), Full{});
#else
        write(to, _mm256_permutevar8x32_epi32(packed, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7)), Full{});
#endif
#elif defined(NORMOPT_NEON)
        const auto steps = [&](int i) { return vcvtnq_s32_f32(x[i] * inverse_); };  // which saturates too
        const auto shorts = [&](int i) NORMOPT_INLINE_LAMBDA {
            const int16x8_t both = vqmovn_high_s32(vqmovn_s32(steps(i)), steps(i + 1));
            return from_zero ? both : vqaddq_s16(both, int16x8_t(zero_ | zero_ << 16));
        };
        vst1q_u8(to, vqmovun_high_s16(vqmovun_s16(shorts(0)), shorts(2)));
#else
        for (int i = 0; i < 4; ++i) store(to + i * kLanes, {x[i]}, Full{});
#endif
    }

private:
    // Adding this rounds to an integer, and leaves it in the low bits.
    static constexpr float kRounder = 0x1.8p23f;

    NORMOPT_INLINE Floats shifted(Floats x) const { return at_most(at_least(x * inverse_, least_), most_) + kRounder; }

    Floats scale_, inverse_, least_, most_;
    Ints zero_;
};

NORMOPT_INLINE Floats nearest_bfloat16(Floats x) {
    BFloat16 rounded[kLanes];
    store(rounded, x);
    return load(rounded);
}

// Whether to round by AVX512-BF16, whose conversion takes subnormal numbers for zero as its products do.
inline bool converts_at_once() { return kLanes == 16 && processor_has(kAvx512Bf16); }

template <int count, class Lanes>
NORMOPT_INLINE void store_bfloat16(BFloat16* to, const Floats (&x)[count], Lanes lanes, [[maybe_unused]] bool at_once) {
#if defined(__AVX512F__) && !defined(NORMOPT_OLD_ASSEMBLER)
    if (at_once) {
        NORMOPT_UNROLL for (int v = 0; v < count; v += 2) {
            __m512i both;
            asm volatile("vcvtne2ps2bf16 %1, %2, %0" : "=v"(both) : "v"(x[v]), "v"(x[(v + 1) % count]));
            count == 1 ? write(to, Shorts(_mm512_castsi512_si256(both)), lanes) : write(to + v * kLanes, both, Full{});
        }
        return;
    }
#endif
    NORMOPT_UNROLL for (int v = 0; v < count; ++v) store(to + v * kLanes, x[v], lanes);
}

// Calls body(i, x, lanes) over [0, count), where x is room for four vectors or for one.
template <class Body>
NORMOPT_INLINE void for_strips(Index count, Body body) {
    Index i = 0;
    for (; i + kStripColumns <= count; i += kStripColumns) {
        Floats four[4];
        body(i, four, Full{});
    }
    for_vectors(count - i, [&](Index j, auto lanes) NORMOPT_INLINE_LAMBDA {
        Floats one[1];
        body(i + j, one, lanes);
    });
}

// A uint8 cannot hold a NaN, so a kernel that meets one declines the call.
class NanWatch {
public:
    template <int count>
    NORMOPT_INLINE void see(const Floats (&x)[count]) {
#if defined(__AVX512F__)
        NORMOPT_UNROLL for (int v = 0; v < count; v += 2) {
            clear_ = _mm512_mask_cmp_ps_mask(clear_, x[v], x[(v + 1) % count], _CMP_ORD_Q);
        }
#else
        NORMOPT_UNROLL for (int v = 0; v < count; ++v) clear_ &= x[v] == x[v];
#endif
    }

    NORMOPT_INLINE void check() const {
#if defined(__AVX512F__)
        const bool clear = clear_ == 0xffff;
#else
        std::int32_t clear = -1;
        for (int i = 0; i < kLanes; ++i) clear &= clear_[i];
#endif
        if (!clear) throw Declined{"a NaN has no int8 value"};
    }

private:
#if defined(__AVX512F__)
    __mmask16 clear_ = 0xffff;
#else
    Ints clear_ = Ints{} - 1;
#endif
};

// Writes `pixels` of x from `first` on, in the element and on the grid of `to`. If x is planar, an image has `plane`.
void round_pixels(const Pixels& x, Index first, Index pixels, Index channels, Index plane, const Pixels& to);

}  // namespace normopt
