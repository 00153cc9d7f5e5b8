// The int8 and bfloat16 microkernels that use x86's vector instructions.
//
// The instructions are assembly, which reads the same at every vector width and needs no compiler flag: so one build
// serves processors with and without them, and cannot use them anywhere else.
#include <utility>

#include "../narrow_product.h"
#include "amx.h"

namespace normopt {
namespace {

// Adds to each lane the products of its four bytes of x and w. For bfloat16 the sums are the bits of floats.
template <Element element>
NORMOPT_INLINE Ints accumulate(Ints sum, Ints x, Ints w) {
#if defined(__AVX512F__)
    if constexpr (element == Element::uint8) asm volatile("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(x), "v"(w));
    if constexpr (element == Element::bfloat16) asm volatile("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(x), "v"(w));
#else
    asm volatile("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum) : "x"(x), "x"(w));
#endif
    return sum;
}

NORMOPT_INLINE Ints spread(const Byte* from) { return Ints{} + read<std::int32_t>(from, Full{}); }

// Without VNNI: sums of two products in 16 bits, which the packing has made sure cannot saturate.
NORMOPT_INLINE Ints pair_sums(Ints x, const Byte* w) {
    Ints sums;
    asm volatile("vpmaddubsw %2, %1, %0" : "=v"(sums) : "v"(x), "m"(*reinterpret_cast<const Ints*>(w)));
    return sums;
}

NORMOPT_INLINE void add_pairs(Ints& sums, Ints more) { asm volatile("vpaddw %1, %0, %0" : "+v"(sums) : "v"(more)); }

NORMOPT_INLINE void add_widened(Ints& sums, Ints pairs, Ints ones) {
    asm volatile("vpmaddwd %2, %1, %1\n\tvpaddd %1, %0, %0" : "+v"(sums), "+v"(pairs) : "v"(ones));
}

template <int row, int rows, int vectors>
void multiply(NarrowProduct& product, const NarrowPanel& panel) {
    constexpr Element kElement = kMicrokernels[row].element;
    constexpr Index kVector = sizeof(Ints), kStep = vectors * kVector;
    Ints sums[rows][vectors];
    NORMOPT_UNROLL for (int v = 0; v < vectors; ++v) {
        const Ints start = product.start ? read<Ints>(product.start + v * kLanes, Full{}) : Ints{};
        NORMOPT_UNROLL for (int r = 0; r < rows; ++r) sums[r][v] = start;
    }
    const Byte *weights = panel.weights, *const windows = product.windows;
    const Index *place = product.places, *const end = place + panel.steps;
    std::uintptr_t ahead = product.ahead;
    const std::uintptr_t pace = product.pace;
    const auto advance = [&](int steps) NORMOPT_INLINE_LAMBDA {
        __builtin_prefetch(reinterpret_cast<const void*>(ahead), 0, 2);
        ahead += steps * pace, place += steps, weights += steps * kStep;
    };
    const auto window_at = [&](int step) NORMOPT_INLINE_LAMBDA {
        const Byte* x = windows + place[step];
        asm("" : "+r"(x));  // or the compiler indexes each load
        return x;
    };

    if constexpr (kMicrokernels[row].name == "byte_pairs") {
        const Ints ones = Ints{} + 0x10001;
        const auto step = [&](auto twinned) NORMOPT_INLINE_LAMBDA {
            const Byte *first = window_at(0), *second = twinned ? window_at(1) : nullptr;
            NORMOPT_UNROLL for (int r = 0; r < rows; ++r) {
                Ints pairs[vectors], x = spread(first + r * kLine);
                NORMOPT_UNROLL for (int v = 0; v < vectors; ++v) pairs[v] = pair_sums(x, weights + v * kVector);
                if constexpr (twinned) {
                    x = spread(second + r * kLine);
                    NORMOPT_UNROLL for (int v = 0; v < vectors; ++v) {
                        add_pairs(pairs[v], pair_sums(x, weights + kStep + v * kVector));
                    }
                }
                NORMOPT_UNROLL for (int v = 0; v < vectors; ++v) add_widened(sums[r][v], pairs[v], ones);
            }
            advance(1 + twinned);
        };
        for (const Index* const last = place + panel.twinned; place != last;) step(std::true_type{});
        while (place != end) step(std::false_type{});
    } else {
        do {
            const Byte* first = window_at(0);
            Ints w[vectors];
            NORMOPT_UNROLL for (int v = 0; v < vectors; ++v) w[v] = read<Ints>(weights + v * kVector, Full{});
            NORMOPT_UNROLL for (int r = 0; r < rows; ++r) {
                const Ints x = spread(first + r * kLine);
                NORMOPT_UNROLL for (int v = 0; v < vectors; ++v) sums[r][v] = accumulate<kElement>(sums[r][v], x, w[v]);
            }
            advance(1);
        } while (place != end);
    }
    product.ahead = ahead;

    float* const to = product.sums;
    NORMOPT_UNROLL for (int r = 0; r < rows; ++r) {
        NORMOPT_UNROLL for (int v = 0; v < vectors; ++v) store(to + r * kStripColumns + v * kLanes, Floats(sums[r][v]));
    }
}

template <int row, int... index>
NarrowMultiply one_of(Index rows, int vectors, std::integer_sequence<int, index...>) {
    constexpr int kMost = kMicrokernels[row].vectors;
    static constexpr NarrowMultiply all[] = {multiply<row, index / kMost + 1, index % kMost + 1>...};
    return all[(rows - 1) * kMost + vectors - 1];
}

template <int row>
NarrowMultiply multiplier(Index rows, int vectors) {
    constexpr Microkernel kernel = kMicrokernels[row];
    static_assert(kernel.element != Element::float32 && kernel.step_bytes == 4);
    return one_of<row>(rows, vectors, std::make_integer_sequence<int, kernel.rows * kernel.vectors>{});
}

}  // namespace

NarrowMultiplier multiplier_of([[maybe_unused]] const Microkernel& kernel) {
#ifndef NORMOPT_OLD_ASSEMBLER
#if defined(__AVX512F__)
    if (kernel.uses_amx()) return multiplier_by_amx(kernel.element);
    if (kernel.name == "bf16") return multiplier<row_of(kInstructionSet, "bf16")>;
#endif
    if (kernel.name == "vnni") return multiplier<row_of(kInstructionSet, "vnni")>;
#endif
    return multiplier<row_of(kInstructionSet, "byte_pairs")>;
}

}  // namespace normopt
