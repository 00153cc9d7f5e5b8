// A few windows times one panel, by each dot product instruction.
#pragma once

#include "narrow_epilogue.h"

namespace normopt {

// sums[rows, vectors * kLanes] = start + windows * panel, where the rows of `sums` are kStripColumns apart.
struct NarrowProduct {
    const Byte* windows;        // of the first row; those of the others follow, kLine apart
    const Index* places;        // of each step in a window
    const std::int32_t* start;  // null for zeros
    float* sums;
    std::uintptr_t ahead, pace;  // it fetches memory from here on meanwhile, so many bytes at each step
    const NarrowEpilogue& epilogue;
    Strip waiting;
};

using NarrowMultiply = void (*)(NarrowProduct&, const NarrowPanel&);

// Gives the function for a tile of this size, up to the microkernel's own.
using NarrowMultiplier = NarrowMultiply (*)(Index rows, int vectors);

// For an int8 or bfloat16 row of the table. x86/ and arm/ hold them.
#if defined(__AVX2__) || defined(NORMOPT_NEON)
NarrowMultiplier multiplier_of(const Microkernel& kernel);
#else
inline NarrowMultiplier multiplier_of(const Microkernel&) { return nullptr; }
#endif

}  // namespace normopt
