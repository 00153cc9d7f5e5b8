#include "product.h"

#include <cmath>
#include <utility>

namespace normopt {
namespace {

template <int rows, int vectors, bool scattered>
NORMOPT_INLINE void accumulate(Product& p, Index offset, const float*& weights, Floats (&sums)[rows][vectors]) {
    Prefetcher ahead = p.ahead;
    const float* const* table = p.rows;
    const float* const* const table_end = table + p.taps * kTileRows;
    do {
        const float* x[rows];
        NORMOPT_UNROLL for (int r = 0; r < rows; ++r) x[r] = scattered ? table[r] + offset : table[r];
        const auto step = [&, places = p.places](Index k) NORMOPT_INLINE_LAMBDA {
            if constexpr (scattered) k = places[k];
            Floats w[vectors];
            NORMOPT_UNROLL for (int v = 0; v < vectors; ++v) w[v] = load(weights + v * kLanes);
            NORMOPT_UNROLL for (int r = 0; r < rows; ++r) {
                const Floats value = broadcast(x[r][k]);
                NORMOPT_UNROLL for (int v = 0; v < vectors; ++v) sums[r][v] = multiply_add(sums[r][v], value, w[v]);
            }
            weights += vectors * kLanes;
        };
        Index k = scattered ? 0 : offset;
        const Index end = k + p.depth;
        for (; k + Prefetcher::kInterval <= end; k += Prefetcher::kInterval) {
            ahead.fetch();
            NORMOPT_UNROLL for (int i = 0; i < Prefetcher::kInterval; ++i) step(k + i);
        }
        _Pragma("GCC unroll 1") for (; k < end; ++k) step(k);
    } while (!scattered && (table += kTileRows) != table_end);
    p.ahead.address = ahead.address;
}

// The panels from column `begin` to `end`, each of `vectors` vectors. Without a finisher, the columns fill them.
template <int rows, int vectors, bool scattered>
void multiply_tiles(Product& p, Index begin, Index end, Finisher finisher) {
    for (Index n = 0; n < p.repeat.count; ++n) {
        const float* weights = p.weights + n * p.repeat.weights + begin * p.taps * p.depth;
        for (Index column = begin; column < end; column += vectors * kLanes) {
            const auto y = [&]() NORMOPT_INLINE_LAMBDA { return p.y + n * p.repeat.y + column; };
            const auto bias = [&]() NORMOPT_INLINE_LAMBDA { return p.bias + n * p.repeat.bias + column; };
            const auto residual = [&]() NORMOPT_INLINE_LAMBDA { return p.residual + n * p.repeat.residual + column; };
            const auto each_line = [&](const float* start, Index stride) NORMOPT_INLINE_LAMBDA {
                NORMOPT_UNROLL for (int r = 0; r < rows; ++r) {
                    NORMOPT_UNROLL for (int line = 0; line < vectors * kLanes; line += 16) prefetch(start, line);
                    start = opaque(start + stride);
                }
            };
            if (p.residual != p.y) each_line(y(), p.stride);
            if (p.residual) each_line(residual(), p.other_stride());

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
            if (!scattered && p.start) each_at(p.start + n * rows * kPanelColumns, kPanelColumns, add);
            accumulate<rows, vectors, scattered>(p, p.offset + n * p.repeat.rows, weights, sums);
            if (finisher) {
                alignas(64) float raw[rows * vectors * kLanes];
                each_at(raw, vectors * kLanes, put);
                Epilogue out = p.epilogue();
                out.y = y(), out.bias = p.bias ? bias() : nullptr, out.residual = p.residual ? residual() : nullptr;
                finisher(out, raw, vectors * kLanes, std::min<Index>(vectors * kLanes, end - column));
                continue;
            }
            // Last, because a large bias would round every product that is added to it.
            if (p.bias) each_at(bias(), 0, add);
            if (p.residual && p.join == Join::add_before) each_at(residual(), p.other_stride(), add);
            with_cheap_activation(p.relu ? Activation::relu : p.act, [&](auto function) NORMOPT_INLINE_LAMBDA {
                each([=](Floats sum, int, int) NORMOPT_INLINE_LAMBDA { return function.forward(sum); });
            });
            if (p.residual && p.join == Join::add_after) each_at(residual(), p.other_stride(), add);
            each_at(y(), p.stride, put);
        }
    }
}

using Tiles = void (*)(Product&, Index, Index, Finisher);

template <int... i>
Tiles tiles_for(Index rows, Index vectors, bool scattered, std::integer_sequence<int, i...>) {
    static constexpr Tiles kInOrder[] = {multiply_tiles<i / kPanelVectors + 1, i % kPanelVectors + 1, false>...};
    static constexpr Tiles kScattered[] = {multiply_tiles<i / kPanelVectors + 1, i % kPanelVectors + 1, true>...};
    return (scattered ? kScattered : kInOrder)[(rows - 1) * kPanelVectors + vectors - 1];
}

}  // namespace

void multiply(Product& p, Index rows) {
    constexpr std::make_integer_sequence<int, kTileRows * kPanelVectors> kAll;
    const bool cheap = !is_costly(p.act) && p.join != Join::multiply_after;
    const auto finisher = [&](bool whole) {
        return cheap && whole ? nullptr : finisher_for(p.relu ? Activation::relu : p.act, rows);
    };
    const Index rest = std::size_t(p.columns) % kPanelColumns, last = p.columns - rest;
    if (last) tiles_for(rows, kPanelVectors, p.places, kAll)(p, 0, last, finisher(true));
    if (rest) tiles_for(rows, ceil_div(rest, kLanes), p.places, kAll)(p, last, p.columns, finisher(rest % kLanes == 0));
}

}  // namespace normopt
