// The one table of GEMM microkernels, for every processor. processor.h chooses from it.
//
// It is only data, so code that is compiled for any instruction set may include it.
#pragma once

#include <string_view>

namespace normopt {

// normopt/ops/native/narrow.py numbers these in the same order.
enum class Element { float32, uint8, bfloat16, float16 };

// What a processor may have, as bits.
using Features = unsigned;
enum : Features {
    kAvx2 = 1 << 0,    // with FMA and F16C
    kAvx512 = 1 << 1,  // F, BW, DQ and VL, and all of kAvx2
    kAvxVnni = 1 << 2,
    kAvx512Vnni = 1 << 3,
    kAvx512Bf16 = 1 << 4,
    kAmxInt8 = 1 << 5,
    kAmxBf16 = 1 << 6,
    kNeon = 1 << 7,
    kArmDotProd = 1 << 8,
    kArmI8mm = 1 << 9,
    kArmBf16 = 1 << 10,
};

struct Microkernel {
    constexpr bool uses_amx() const { return needs & (kAmxInt8 | kAmxBf16); }
    constexpr bool sums_integers() const { return element == Element::uint8; }

    std::string_view name;   // as in NORMOPT_WITHOUT
    std::string_view build;  // the instruction set whose build holds it
    Element element;         // of the input; for uint8 the weights are int8, and all rows give the same sums
    Features needs;
    // One call takes up to this many pixels and vectors of columns, and goes through their depth so many bytes a step.
    int rows, vectors, step_bytes;
    bool signed_inputs = false;  // whether it takes a uint8 input q as the int8 q - 128
};

// Fastest first. The float32 rows are the builds, and serve the other elements too where no row for those can run.
constexpr Microkernel kMicrokernels[] = {
    // clang-format off
    {"floats",     "avx512",   Element::float32,  kAvx512,      6, 4,  4},
    {"amx_int8",   "avx512",   Element::uint8,    kAmxInt8,    32, 2, 64},
    {"vnni",       "avx512",   Element::uint8,    kAvx512Vnni,  6, 4,  4},
    {"byte_pairs", "avx512",   Element::uint8,    kAvx512,      5, 4,  4},
    {"amx_bf16",   "avx512",   Element::bfloat16, kAmxBf16,    32, 2, 64},
    {"bf16",       "avx512",   Element::bfloat16, kAvx512Bf16,  6, 4,  4},

    {"floats",     "avx2",     Element::float32,  kAvx2,        6, 2,  4},
    {"vnni",       "avx2",     Element::uint8,    kAvxVnni,     6, 2,  4},
    {"byte_pairs", "avx2",     Element::uint8,    kAvx2,        5, 2,  4},

    {"floats",     "neon",     Element::float32,  kNeon,        6, 4, 16},
    {"usdot",      "neon",     Element::uint8,    kArmI8mm,     6, 4, 16},
    {"sdot",       "neon",     Element::uint8,    kArmDotProd,  6, 4, 16, true},
    {"bfdot",      "neon",     Element::bfloat16, kArmBf16,     6, 4, 16},

    {"floats",     "portable", Element::float32,  0,            6, 2,  4},
    // clang-format on
};

// The place in the table of a build's microkernel of this name, or else of its float32 one.
constexpr int row_of(std::string_view build, std::string_view name) {
    int row = 0, floats = 0;
    for (const Microkernel& kernel : kMicrokernels) {
        if (kernel.build == build && kernel.name == name) return row;
        if (kernel.build == build && kernel.element == Element::float32) floats = row;
        ++row;
    }
    return floats;
}

}  // namespace normopt
