#include "gather.h"

#include <algorithm>
#include <utility>

namespace normopt {
namespace {

using Four = float __attribute__((vector_size(16)));

// Interleaves the halves of two vectors from `first` on.
template <int first, class Vector, int... lane>
NORMOPT_INLINE Vector zipped(Vector a, Vector b, std::integer_sequence<int, lane...>) {
    return Vector{(lane % 2 ? b : a)[first + lane / 2]...};
}

template <class Vector, int count = sizeof(Vector) / sizeof(float)>
NORMOPT_INLINE void transpose_square(const float* from, Index step, float* to, Index to_pitch) {
    constexpr std::make_integer_sequence<int, count> kEach;
    Vector rows[count], next[count];
    NORMOPT_UNROLL for (int i = 0; i < count; ++i) rows[i] = read<Vector>(from + i * step, Full{});
    NORMOPT_UNROLL for (int round = 1; round < count; round *= 2) {
        NORMOPT_UNROLL for (int i = 0; i < count / 2; ++i) {
            next[2 * i] = zipped<0>(rows[i], rows[i + count / 2], kEach);
            next[2 * i + 1] = zipped<count / 2>(rows[i], rows[i + count / 2], kEach);
        }
        NORMOPT_UNROLL for (int i = 0; i < count; ++i) rows[i] = next[i];
    }
    NORMOPT_UNROLL for (int i = 0; i < count; ++i) write(to + i * to_pitch, rows[i], Full{});
}

// Returns whether there was room for a square. The last ones overlap those before them.
template <class Vector>
bool transpose(const float* from, Index step, float* to, Index to_pitch, Index rows, Index columns) {
    constexpr Index kSide = sizeof(Vector) / sizeof(float);
    if (rows < kSide || columns < kSide) return false;
    for (Index down = 0; down < rows; down += kSide) {
        for (Index across = 0; across < columns; across += kSide) {
            const Index r = std::min(down, rows - kSide), c = std::min(across, columns - kSide);
            transpose_square<Vector>(from + r + c * step, step, to + r * to_pitch + c, to_pitch);
        }
    }
    return true;
}

}  // namespace

void gather(const float* from, Index pitch, Index step, float* to, Index to_pitch, Index rows, Index columns) {
    if (pitch == 1 && step > 1) {
        if (transpose<Floats>(from, step, to, to_pitch, rows, columns)) return;
        if (transpose<Four>(from, step, to, to_pitch, rows, columns)) return;
    }
    for (Index r = 0; r < rows; ++r) {
        const float* __restrict in = from + r * pitch;
        float* __restrict out = to + r * to_pitch;
        if (step == 1) {
            convert(in, out, columns);
        } else {
            with_count<0, 2, 3, 4>(step, [&](auto step) NORMOPT_INLINE_LAMBDA {
                for (Index c = 0; c < columns; ++c) out[c] = in[c * step];
            });
        }
    }
}

}  // namespace normopt
