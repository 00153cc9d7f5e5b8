// The int8 and bfloat16 microkernels of the neon build.
#include <utility>

#include "../narrow_product.h"
#include "lanes.h"

namespace normopt {
namespace {

template <ByLane instruction, int rows, int vectors>
void multiply(NarrowProduct& product, const NarrowPanel& panel) {
    Floats sums[rows][vectors];
    NORMOPT_UNROLL for (int v = 0; v < vectors; ++v) {
        const Floats start = product.start ? read<Floats>(product.start + v * kLanes, Full{}) : Floats{};
        NORMOPT_UNROLL for (int r = 0; r < rows; ++r) sums[r][v] = settled(start);
    }
    const Byte *weights = panel.weights, *const windows = product.windows;
    const Index *place = product.places, *const end = place + panel.steps;
    std::uintptr_t ahead = product.ahead;
    const std::uintptr_t pace = product.pace;
    do {
        const Byte* const first = opaque(windows + *place);
        Floats x[rows];
        NORMOPT_UNROLL for (int r = 0; r < rows; ++r) x[r] = read<Floats>(first + r * kLine, Full{});
        add_lanes<instruction, 1, kLanes>(sums, x, weights);
        __builtin_prefetch(reinterpret_cast<const void*>(ahead), 0, 2);
        ahead += pace, weights += vectors * kLanes * sizeof(Floats);
    } while (++place != end);
    product.ahead = ahead;

    float* const to = product.sums;
    NORMOPT_UNROLL for (int r = 0; r < rows; ++r) {
        NORMOPT_UNROLL for (int v = 0; v < vectors; ++v) store(to + r * kStripColumns + v * kLanes, sums[r][v]);
    }
}

template <ByLane instruction, int most, int... index>
NarrowMultiply one_of(Index rows, int vectors, std::integer_sequence<int, index...>) {
    static constexpr NarrowMultiply all[] = {multiply<instruction, index / most + 1, index % most + 1>...};
    return all[(rows - 1) * most + vectors - 1];
}

template <ByLane instruction, int row>
NarrowMultiply multiplier(Index rows, int vectors) {
    constexpr Microkernel kernel = kMicrokernels[row];
    static_assert(kernel.step_bytes == sizeof(Floats) && kernel.signed_inputs == (instruction == ByLane::sdot));
    constexpr std::make_integer_sequence<int, kernel.rows * kernel.vectors> kSizes;
    return one_of<instruction, kernel.vectors>(rows, vectors, kSizes);
}

}  // namespace

NarrowMultiplier multiplier_of(const Microkernel& kernel) {
    if (kernel.name == "usdot") return multiplier<ByLane::sudot, row_of(kInstructionSet, "usdot")>;
    if (kernel.name == "sdot") return multiplier<ByLane::sdot, row_of(kInstructionSet, "sdot")>;
    return multiplier<ByLane::bfdot, row_of(kInstructionSet, "bfdot")>;
}

}  // namespace normopt
