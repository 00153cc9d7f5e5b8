// The step that NEON's microkernels share: each instruction multiplies a vector of weights by one lane of a vector of
// inputs, so that a row's input is loaded once for four of them, and never broadcast.
#pragma once

#include "../elements.h"

namespace normopt {

// The instructions' by-element forms, on whole vectors. They all have their operands in the same bits.
enum class ByLane : std::uint32_t {
    fmla = 0x4f801000,   // float32
    sdot = 0x4f80e000,   // four int8 weights by four int8 inputs
    sudot = 0x4f00f000,  // by four uint8 inputs: usdot, with the lane taken from its unsigned side
    bfdot = 0x4f40f000,  // two bfloat16 by two
};

// The assembler takes the newer ones by name only in a file for a newer processor, and then the compiler could use that
// processor's other instructions anywhere. So they are encoded here, with symbols for the registers' numbers.
asm(".irp n,0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15,16,17,18,19,20,21,22,23,24,25,26,27,28,29,30,31\n"
    ".set .Lnumber_of_v\\n, \\n\n"
    ".endr");

template <ByLane instruction, int lane>
NORMOPT_INLINE Floats add_by_lane(Floats sum, Floats w, Floats x) {
    constexpr std::uint32_t kWord = std::uint32_t(instruction) | lane % 2 << 21 | lane / 2 << 11;
    asm volatile(".inst %c3 | .Lnumber_of_%0 | (.Lnumber_of_%1 << 5) | (.Lnumber_of_%2 << 16)"
                 : "+w"(sum)
                 : "w"(w), "w"(x), "i"(kWord));
    return sum;
}

// sums[r][v] += weights[lane][v] * x[r][lane], for the four lanes in turn. Vectors of any element pass as Floats, and
// the strides count vectors. A whole tile leaves two registers for weights: one is loaded while the other is used.
template <ByLane instruction, int lane_stride, int vector_stride, int rows, int vectors>
NORMOPT_INLINE void add_lanes(Floats (&sums)[rows][vectors], const Floats (&x)[rows], const void* weights) {
    const auto weight = [=](int i) NORMOPT_INLINE_LAMBDA {
        const int vector = i / vectors * lane_stride + i % vectors * vector_stride;
        return read<Floats>(static_cast<const char*>(weights) + vector * sizeof(Floats), Full{});
    };
    Floats next = weight(0);
    const auto add = [&](auto lane) NORMOPT_INLINE_LAMBDA {
        NORMOPT_UNROLL for (int v = 0; v < vectors; ++v) {
            const Floats w = next;
            if (const int following = lane * vectors + v + 1; following < kLanes * vectors) next = weight(following);
            NORMOPT_UNROLL for (int r = 0; r < rows; ++r) sums[r][v] =
                add_by_lane<instruction, lane>(sums[r][v], w, x[r]);
        }
    };
    add(std::integral_constant<int, 0>{}), add(std::integral_constant<int, 1>{});
    add(std::integral_constant<int, 2>{}), add(std::integral_constant<int, 3>{});
}

}  // namespace normopt
