// Vectors as wide as the instruction set being compiled for.
// The kernels use the compiler's operators on these types, so that one source serves every build.
#pragma once

#include <cstdint>
#include <cstring>
#include <type_traits>

#if defined(__AVX2__)
// GCC 12 warns about the deliberately undefined vectors in its own AVX-512 header.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop
#elif defined(NORMOPT_NEON)
#include <arm_neon.h>
#endif

#include "kernels.h"

#define NORMOPT_INLINE inline __attribute__((always_inline))
#define NORMOPT_INLINE_LAMBDA __attribute__((always_inline))
// For loops over arrays that must stay in registers.
#define NORMOPT_UNROLL _Pragma("GCC unroll 32")

namespace normopt {

#if defined(__AVX512F__)
constexpr int kLanes = 16;
constexpr const char* kInstructionSet = "avx512";
#elif defined(__AVX2__)
constexpr int kLanes = 8;
constexpr const char* kInstructionSet = "avx2";
#elif defined(NORMOPT_NEON)
constexpr int kLanes = 4;
constexpr const char* kInstructionSet = "neon";
#else
constexpr int kLanes = 4;
constexpr const char* kInstructionSet = "portable";
#endif

#if defined(__AVX512F__) || defined(NORMOPT_NEON)
constexpr int kRegisters = 32;
#else
constexpr int kRegisters = 16;
#endif

using Floats = float __attribute__((vector_size(4 * kLanes)));
using Ints = std::int32_t __attribute__((vector_size(4 * kLanes)));
using Bits = std::uint32_t __attribute__((vector_size(4 * kLanes)));
using Shorts = std::uint16_t __attribute__((vector_size(2 * kLanes)));
using HalfOfDoubles = double __attribute__((vector_size(4 * kLanes)));

struct Half {
    std::uint16_t bits;
};
struct BFloat16 {
    std::uint16_t bits;
};

// How many lanes a load or store touches. The lanes that a partial load leaves out are zero.
struct Full {};
struct Partial {
    int count;
};

// Calls body(i, lanes) for each vector of [0, count).
template <class Body>
NORMOPT_INLINE void for_vectors(Index count, Body body) {
    Index i = 0;
    for (; i + kLanes <= count; i += kLanes) body(i, Full{});
    if (i < count) body(i, Partial{int(count - i)});
}

// Calls body(count), with a compile-time constant if it is one of the usual counts, so that loops over it unroll.
template <Index usual, Index... others, class Body>
NORMOPT_INLINE void with_count(Index count, Body body) {
    if (count == usual) return body(std::integral_constant<Index, usual>{});
    if constexpr (sizeof...(others) > 0) {
        with_count<others...>(count, body);
    } else {
        body(count);
    }
}

// Calls body with a value of the element type that `dtype` names.
template <class Body>
NORMOPT_INLINE auto with_type(DType dtype, Body body) {
    if (dtype == DType::float16) return body(Half{});
    if (dtype == DType::bfloat16) return body(BFloat16{});
    return body(float{});
}

constexpr Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }
constexpr Index round_up(Index a, Index b) { return ceil_div(a, b) * b; }

NORMOPT_INLINE Floats broadcast(float value) { return value - Floats{}; }

// Makes the compiler have x in a register at this point. GCC otherwise reorders a loop that needs nearly all of them
// until it runs out.
NORMOPT_INLINE Floats settled(Floats x) {
#if defined(__x86_64__)
    asm volatile("" : "+v"(x));
#elif defined(__aarch64__)
    asm volatile("" : "+w"(x));
#endif
    return x;
}

// sum + a * b, settled. With no register to spare that is not enough: GCC moves the sums between registers until it
// has to spill some, which costs a matrix product an eighth of its speed.
NORMOPT_INLINE Floats multiply_add(Floats sum, Floats a, Floats b) {
#if defined(__AVX2__)
    if constexpr (kRegisters < 32) {
        asm volatile("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
        return sum;
    }
#endif
    return settled(sum + a * b);
}

// One value that multiplies whole vectors. NEON takes it from a register's first lane, where GCC would broadcast it.
#if defined(NORMOPT_NEON)
using Factor = float;
NORMOPT_INLINE Factor as_factor(float value) { return value; }
NORMOPT_INLINE Floats multiply_add(Floats sum, Factor a, Floats b) {
    asm volatile("fmla %0.4s, %2.4s, %1.s[0]" : "+w"(sum) : "w"(a), "w"(b));
    return sum;
}
#else
using Factor = Floats;
NORMOPT_INLINE Factor as_factor(float value) { return broadcast(value); }
#endif

// Hides where a pointer came from. GCC otherwise works out a loop's every address beforehand, and spills them.
template <class T>
NORMOPT_INLINE T* opaque(T* pointer) {
    asm volatile("" : "+r"(pointer));
    return pointer;
}

// x[i] = step(i) for each i, in this order. A processor overlaps only a few long chains of arithmetic by itself, so
// such a function takes several vectors through each of its steps in turn.
template <int count, class Step>
NORMOPT_INLINE void in_turn(Floats (&x)[count], Step step) {
    NORMOPT_UNROLL for (int i = 0; i < count; ++i) x[i] = count > 1 ? settled(step(i)) : step(i);
}

// `negative` in the lanes where x has its sign bit set, and `positive` in the others.
NORMOPT_INLINE Floats by_sign(Floats x, Floats negative, Floats positive) {
#if defined(__AVX2__) && !defined(__AVX512F__)
    return _mm256_blendv_ps(positive, negative, x);
#else
    return Ints(x) < 0 ? negative : positive;
#endif
}

#if defined(__AVX512F__)
constexpr bool kSplitsExponents = true;
NORMOPT_INLINE Floats above_floor(Floats x) { return _mm512_reduce_ps(x, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC); }
// x * 2^floor(exponent)
NORMOPT_INLINE Floats times_power(Floats x, Floats exponent) { return _mm512_scalef_ps(x, exponent); }

// x / y to about one unit in the last place, for y of at least 1. Dividing 16 lanes is slower than a Newton step.
NORMOPT_INLINE Floats quotient(Floats x, Floats y) {
    const Floats guess = _mm512_rcp14_ps(y), error = _mm512_min_ps(1.0f - guess * y, broadcast(1.0f));  // never NaN
    return x * (guess + guess * error);
}
#else
constexpr bool kSplitsExponents = false;
Floats above_floor(Floats x);
Floats times_power(Floats x, Floats exponent);
NORMOPT_INLINE Floats quotient(Floats x, Floats y) { return x / y; }
#endif

NORMOPT_INLINE Floats abs(Floats x) { return Floats(Bits(x) & 0x7fffffffu); }

// Both keep a NaN in x. GCC does not find the single x86 instruction when the bound is a constant.
#if defined(__AVX512F__)
NORMOPT_INLINE Floats at_least(Floats x, Floats bound) { return _mm512_max_ps(bound, x); }
NORMOPT_INLINE Floats at_most(Floats x, Floats bound) { return _mm512_min_ps(bound, x); }
#elif defined(__AVX2__)
NORMOPT_INLINE Floats at_least(Floats x, Floats bound) { return _mm256_max_ps(bound, x); }
NORMOPT_INLINE Floats at_most(Floats x, Floats bound) { return _mm256_min_ps(bound, x); }
#else
NORMOPT_INLINE Floats at_least(Floats x, Floats bound) { return bound > x ? bound : x; }
NORMOPT_INLINE Floats at_most(Floats x, Floats bound) { return bound < x ? bound : x; }
#endif

NORMOPT_INLINE Ints lane_numbers() {
    Ints numbers{};
    for (int i = 0; i < kLanes; ++i) numbers[i] = i;
    return numbers;
}

// x, with `other` in the lanes that `lanes` leaves out.
NORMOPT_INLINE Floats pad(Floats x, Floats, Full) { return x; }
NORMOPT_INLINE Floats pad(Floats x, Floats other, Partial lanes) { return lane_numbers() < lanes.count ? x : other; }

// The address may lie outside any tensor, so it is worked out as an integer.
template <class T>
NORMOPT_INLINE void prefetch(const T* base, Index elements_ahead) {
    __builtin_prefetch(reinterpret_cast<const void*>(std::uintptr_t(base) + elements_ahead * sizeof(T)));
}

// For memory that is about to be written. Another core may hold it, and takes long to give it up.
template <class T>
NORMOPT_INLINE void prefetch_to_write(const T* base, Index elements_ahead) {
    const std::uintptr_t address = std::uintptr_t(base) + elements_ahead * sizeof(T);
#if defined(__AVX2__)
    asm volatile("prefetchw %a0" : : "p"(address));
#else
    __builtin_prefetch(reinterpret_cast<const void*>(address), 1);
#endif
}

// Prefetches a column of several rows, once per cache line of columns. Only as far as the second-level cache: rows a
// power of two apart share a set of the first, and would evict each other.
template <class T>
NORMOPT_INLINE void prefetch_rows(const T* base, Index stride, Index first_row, Index rows, Index column) {
    if (column & (64 / sizeof(T) - 1)) return;
    for (Index row = first_row; row < first_row + rows; ++row) {
        const std::uintptr_t address = std::uintptr_t(base) + (row * stride + column) * sizeof(T);
        __builtin_prefetch(reinterpret_cast<const void*>(address), 0, 2);
    }
}

// Joins the lanes pairwise, by halves.
template <class Vector, class Join>
NORMOPT_INLINE float fold_lanes(Vector x, Join join) {
    if constexpr (sizeof x == 16) {
        const Vector pairs = join(x, Vector{x[2], x[3], x[2], x[3]});
        return join(pairs, Vector{pairs[1], pairs[1], pairs[1], pairs[1]})[0];
    } else {
        typedef float Part __attribute__((vector_size(sizeof x / 2)));
        Part parts[2];
        std::memcpy(parts, &x, sizeof x);
        return fold_lanes(join(parts[0], parts[1]), join);
    }
}

NORMOPT_INLINE float total(Floats x) {
    return fold_lanes(x, [](auto a, auto b) NORMOPT_INLINE_LAMBDA { return a + b; });
}
NORMOPT_INLINE float largest(Floats x) {
    return fold_lanes(x, [](auto a, auto b) NORMOPT_INLINE_LAMBDA { return a > b ? a : b; });
}

}  // namespace normopt
