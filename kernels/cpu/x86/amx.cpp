// Tiles 0 to 3 hold the sums of 32 rows and 32 columns, 4 and 5 the windows, and 6 and 7 the weights.
#include "amx.h"

#if defined(__AVX512F__) && !defined(NORMOPT_OLD_ASSEMBLER)
namespace normopt {
namespace {

constexpr Index kRows = 16, kTileBytes = kRows * kLine;

// AddressSanitizer does not see into assembly, so its build reads both ends of each row as well.
NORMOPT_INLINE void touch([[maybe_unused]] const void* tile, [[maybe_unused]] Index stride) {
#ifdef __SANITIZE_ADDRESS__
    const volatile Byte* bytes = static_cast<const Byte*>(tile);
    for (Index row = 0; row < kRows; ++row) (void)(bytes[row * stride] + bytes[row * stride + kLine - 1]);
#endif
}

// A `passing` tile is not read again soon, and so does not push the others out of the first-level cache.
template <int tile, bool passing = false>
NORMOPT_INLINE void load_tile(const void* from, Index stride) {
    touch(from, stride);
    if constexpr (passing) {
        asm volatile("tileloaddt1 (%0,%1,1), %%tmm%c2" : : "r"(from), "r"(stride), "i"(tile) : "memory");
    } else {
        asm volatile("tileloadd (%0,%1,1), %%tmm%c2" : : "r"(from), "r"(stride), "i"(tile) : "memory");
    }
}

template <int tile>
NORMOPT_INLINE void start_tile(const std::int32_t* start) {
    if (start) return load_tile<tile>(start + tile % 2 * kLanes, 0);
    asm volatile("tilezero %%tmm%c0" : : "i"(tile));
}

template <int tile>
NORMOPT_INLINE void store_tile(float* sums) {
    constexpr Index stride = kStripColumns * sizeof(float);
    float* to = sums + tile / 2 * kRows * kStripColumns + tile % 2 * kLanes;
    touch(to, stride);
    asm volatile("tilestored %%tmm%c2, (%0,%1,1)" : : "r"(to), "r"(stride), "i"(tile) : "memory");
}

template <Element element, int tile>
NORMOPT_INLINE void accumulate() {
    if constexpr (element == Element::uint8) {
        asm volatile("tdpbusd %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(tile), "i"(4 + tile / 2), "i"(6 + tile % 2));
    } else {
        asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(tile), "i"(4 + tile / 2), "i"(6 + tile % 2));
    }
}

template <Element element, bool tall, bool wide>
void multiply(NarrowProduct& product, const NarrowPanel& panel) {
    start_tile<0>(product.start);
    if (wide) start_tile<1>(product.start);
    if (tall) start_tile<2>(product.start);
    if (tall && wide) start_tile<3>(product.start);

    // A strip is two panels, so each works off half of the last one, in a few turns.
    constexpr Index kTurns = 4;
    const Index steps = panel.steps, interval = (steps + kTurns - 1) / kTurns;
    const Index portion = steps == 1 ? kRows : steps < kTurns ? kRows / 2 : kRows / kTurns;
    const Byte *weights = panel.weights, *const windows = product.windows;
    const Index* const places = product.places;
    const std::uintptr_t pace = product.pace;
    std::uintptr_t ahead = product.ahead & -kLine, goal = product.ahead;
    for (Index step = 0, turn = 0; step < steps; ++step, weights += (1 + wide) * kTileBytes) {
        const Byte* x = windows + places[step];
        load_tile<6, true>(weights, kLine);
        load_tile<4>(x, kLine);
        accumulate<element, 0>();
        if (tall) load_tile<5>(x + kTileBytes, kLine), accumulate<element, 2>();
        if (wide) load_tile<7, true>(weights + kTileBytes, kLine), accumulate<element, 1>();
        if (tall && wide) accumulate<element, 3>();
        for (goal += pace; ahead + kLine <= goal; ahead += kLine) {
            __builtin_prefetch(reinterpret_cast<const void*>(ahead), 0, 2);
        }
        if (step == turn) product.epilogue.finish(product.waiting, portion), turn += interval;
    }
    product.ahead = goal;

    store_tile<0>(product.sums);
    if (tall) store_tile<2>(product.sums);
    if (wide) store_tile<1>(product.sums);
    if (tall && wide) store_tile<3>(product.sums);
}

template <Element element>
NarrowMultiply multiplier(Index rows, int vectors) {
    constexpr Microkernel kernel =
        kMicrokernels[row_of(kInstructionSet, element == Element::uint8 ? "amx_int8" : "amx_bf16")];
    static_assert(kernel.rows == 2 * kRows && kernel.vectors == 2 && kernel.step_bytes == kLine);
    static constexpr NarrowMultiply all[2][2] = {{multiply<element, false, false>, multiply<element, false, true>},
                                                 {multiply<element, true, false>, multiply<element, true, true>}};
    return all[rows > kRows][vectors > 1];
}

}  // namespace

NarrowMultiplier multiplier_by_amx(Element element) {
    return element == Element::uint8 ? multiplier<Element::uint8> : multiplier<Element::bfloat16>;
}

TileSetup::TileSetup(bool needed) : needed_(needed) {
    alignas(kLine) static constexpr struct {
        Byte palette = 1, reserved[15] = {};
        std::uint16_t bytes[16] = {kLine, kLine, kLine, kLine, kLine, kLine, kLine, kLine};
        Byte rows[16] = {kRows, kRows, kRows, kRows, kRows, kRows, kRows, kRows};
    } whole_tiles;
    if (needed) asm volatile("ldtilecfg %0" : : "m"(whole_tiles));
}

TileSetup::~TileSetup() {
    if (needed_) asm volatile("tilerelease");
}

}  // namespace normopt
#endif
