#include "product.h"

#include <cmath>
#include <utility>

#if defined(NORMOPT_NEON)
#include "arm/lanes.h"
#endif

namespace normopt {
namespace {

template <int rows, int vectors>
NORMOPT_INLINE void accumulate(Product& p, Index offset, const float*& weights, Floats (&sums)[rows][vectors]) {
    Prefetcher ahead = p.ahead;
    const float* const* table = p.rows;
    const float* const* const table_end = table + p.taps * kTileRows;
    do {
        if (!table[0]) {
            weights += p.depth * vectors * kLanes;
            continue;
        }
        const float* x[rows];
        NORMOPT_UNROLL for (int r = 0; r < rows; ++r) x[r] = table[r];
        const auto step = [&](Index k) NORMOPT_INLINE_LAMBDA {
            Floats w[vectors];
            NORMOPT_UNROLL for (int v = 0; v < vectors; ++v) w[v] = load(weights + v * kLanes);
            NORMOPT_UNROLL for (int r = 0; r < rows; ++r) {
                const Factor value = as_factor(x[r][k]);
                NORMOPT_UNROLL for (int v = 0; v < vectors; ++v) sums[r][v] = multiply_add(sums[r][v], value, w[v]);
            }
            weights += vectors * kLanes;
        };
        Index k = offset;
        const Index end = k + p.depth;
        for (; k + Prefetcher::kInterval <= end; k += Prefetcher::kInterval) {
            ahead.fetch();
#if defined(NORMOPT_NEON)
            static_assert(Prefetcher::kInterval == kLanes);
            Floats values[rows];
            NORMOPT_UNROLL for (int r = 0; r < rows; ++r) values[r] = load(x[r] + k);
            add_lanes<ByLane::fmla, vectors, 1>(sums, values, weights);
            weights += kLanes * vectors * kLanes;
#else
            NORMOPT_UNROLL for (int i = 0; i < Prefetcher::kInterval; ++i) step(k + i);
#endif
        }
        _Pragma("GCC unroll 1") for (; k < end; ++k) step(k);
    } while ((table += kTileRows) != table_end);
    p.ahead.address = ahead.address;
}

// The panels from column `begin` to `end`, each of `vectors` vectors. Without a finisher, the columns fill them.
template <int rows, int vectors>
void multiply_tiles(Product& p, Index begin, Index end, Finisher finisher) {
    const Epilogue& out = p.out;
    for (Index n = 0; n < p.repeat.count; ++n) {
        const float* weights = p.weights + n * p.repeat.weights + begin * p.taps * p.depth;
        for (Index column = begin; column < end; column += vectors * kLanes) {
            const auto y = [&]() NORMOPT_INLINE_LAMBDA { return out.y + n * p.repeat.y + column; };
            const auto own = [&](const float* all) NORMOPT_INLINE_LAMBDA { return all + n * p.repeat.bias + column; };
            const auto residual = [&]() NORMOPT_INLINE_LAMBDA { return out.residual + n * p.repeat.residual + column; };
            const auto each_line = [&](const float* start, Index stride, auto fetch) NORMOPT_INLINE_LAMBDA {
                NORMOPT_UNROLL for (int r = 0; r < rows; ++r) {
                    NORMOPT_UNROLL for (int line = 0; line < vectors * kLanes; line += 16) fetch(start, line);
                    start = opaque(start + stride);
                }
            };
            each_line(y(), out.stride, prefetch_to_write<float>);
            if (out.residual && out.residual != out.y) each_line(residual(), out.residual_stride, prefetch<float>);

            Floats sums[rows][vectors];
            const auto each = [&](auto body) NORMOPT_INLINE_LAMBDA {
                NORMOPT_UNROLL for (int r = 0; r < rows; ++r) {
                    NORMOPT_UNROLL for (int v = 0; v < vectors; ++v) sums[r][v] = settled(body(sums[r][v], r, v));
                }
            };
            const auto each_at = [&](auto* start, Index stride, auto body) NORMOPT_INLINE_LAMBDA {
                each([&](Floats sum, int r, int v) NORMOPT_INLINE_LAMBDA {
                    if (r && !v) start = opaque(start + stride);
                    return body(sum, start + v * kLanes);
                });
            };
            const auto put = [](Floats sum, float* to) NORMOPT_INLINE_LAMBDA { return store(to, sum), sum; };
            const auto add = [](Floats sum, const float* from) NORMOPT_INLINE_LAMBDA { return sum + load(from); };

            each([](Floats, int, int) NORMOPT_INLINE_LAMBDA { return Floats{}; });
            if (p.start) each_at(p.start + n * rows * kPanelColumns, kPanelColumns, add);
            accumulate(p, p.offset + n * p.repeat.rows, weights, sums);
            if (finisher) {
                alignas(64) float raw[rows * vectors * kLanes];
                each_at(raw, vectors * kLanes, put);
                Epilogue here = out;
                here.y = y(), here.residual = out.residual ? residual() : nullptr;
                here.bias = out.bias ? own(out.bias) : nullptr, here.slope = out.slope ? own(out.slope) : nullptr;
                finisher(here, raw, vectors * kLanes, std::min<Index>(vectors * kLanes, end - column));
                continue;
            }
            // Last, because a large bias would round every product that is added to it.
            if (out.bias) each_at(own(out.bias), 0, add);
            if (out.residual && out.join == Join::add_before) each_at(residual(), out.residual_stride, add);
            with_cheap_activation(out.act, [&](auto function) NORMOPT_INLINE_LAMBDA {
                each([=](Floats sum, int, int) NORMOPT_INLINE_LAMBDA { return function.forward(sum); });
            });
            if (out.residual && out.join == Join::add_after) each_at(residual(), out.residual_stride, add);
            each_at(y(), out.stride, put);
        }
    }
}

using Tiles = void (*)(Product&, Index, Index, Finisher);

template <int... i>
Tiles tiles_for(Index rows, Index vectors, std::integer_sequence<int, i...>) {
    static constexpr Tiles kAll[] = {multiply_tiles<i / kPanelVectors + 1, i % kPanelVectors + 1>...};
    return kAll[(rows - 1) * kPanelVectors + vectors - 1];
}

}  // namespace

void multiply(Product& p, Index rows) {
    constexpr std::make_integer_sequence<int, kTileRows * kPanelVectors> kAll;
    const bool cheap = !is_costly(p.out.act) && p.out.join != Join::multiply_after && !p.out.slope;
    const auto finisher = [&](bool whole) { return cheap && whole ? nullptr : finisher_for(p.out.act, rows); };
    const Index rest = std::size_t(p.columns) % kPanelColumns, last = p.columns - rest;
    if (last) tiles_for(rows, kPanelVectors, kAll)(p, 0, last, finisher(true));
    if (rest) tiles_for(rows, ceil_div(rest, kLanes), kAll)(p, last, p.columns, finisher(rest % kLanes == 0));
}

}  // namespace normopt
