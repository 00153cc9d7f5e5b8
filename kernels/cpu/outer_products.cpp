#include "outer_products.h"

#include <utility>

namespace normopt {
namespace {

template <int rows, int vectors>
void outer_products(const float* a, const float* b, Index terms, float* sums, bool adds, Lookahead::Job job) {
    Floats tile[rows][vectors];
    const auto each = [&](auto body) NORMOPT_INLINE_LAMBDA {
        NORMOPT_UNROLL for (int r = 0; r < rows; ++r) {
            NORMOPT_UNROLL for (int v = 0; v < vectors; ++v) body(tile[r][v], sums + r * kPanelColumns + v * kLanes);
        }
    };
    each([](Floats& sum, float* at) NORMOPT_INLINE_LAMBDA { sum = Floats{}, __builtin_prefetch(at); });
    const auto step = [&]() NORMOPT_INLINE_LAMBDA {
        Floats row[vectors];
        NORMOPT_UNROLL for (int v = 0; v < vectors; ++v) row[v] = load(b + v * kLanes);
        NORMOPT_UNROLL for (int r = 0; r < rows; ++r) {
            const Factor value = as_factor(a[r]);
            NORMOPT_UNROLL for (int v = 0; v < vectors; ++v) tile[r][v] = multiply_add(tile[r][v], value, row[v]);
        }
        a += kStrip, b += kPanelColumns;
    };
    for (; terms >= Lookahead::kTermsPerPixel; terms -= Lookahead::kTermsPerPixel, job.address += job.pitch) {
        if (job.pitch) {
            NORMOPT_UNROLL for (int line = 0; line < kPanelColumns * 4; line += 64) {
                __builtin_prefetch(reinterpret_cast<const void*>(job.address + line), 0, 2);
            }
        }
        NORMOPT_UNROLL for (int i = 0; i < Lookahead::kTermsPerPixel; ++i) step();
    }
    _Pragma("GCC unroll 1") for (; terms > 0; --terms) step();
    if (adds) each([](Floats& sum, float* at) NORMOPT_INLINE_LAMBDA { sum += load(at); });
    each([](Floats& sum, float* at) NORMOPT_INLINE_LAMBDA { store(at, sum); });
}

template <int... i>
auto outer_products_for(Index rows, Index vectors, std::integer_sequence<int, i...>) {
    static constexpr decltype(&outer_products<1, 1>) kAll[] = {
        outer_products<i / kPanelVectors + 1, i % kPanelVectors + 1>...};
    return kAll[(rows - 1) * kPanelVectors + vectors - 1];
}

}  // namespace

void multiply_strip(const float* a, const float* b, Index terms, Index rows, Index columns, float* sums, bool adds,
                    Lookahead& ahead) {
    constexpr std::make_integer_sequence<int, kTileRows * kPanelVectors> kAll;
    for (Index row = 0, tiles = ceil_div(rows, kTileRows), height; tiles; row += height, --tiles) {
        height = tiles == 1 ? rows - row : tiles == 2 ? (rows - row + 1) / 2 : kTileRows;
        outer_products_for(height, ceil_div(columns, kLanes), kAll)(a + row, b, terms, sums + row * kPanelColumns, adds,
                                                                    ahead.take());
    }
}

}  // namespace normopt
