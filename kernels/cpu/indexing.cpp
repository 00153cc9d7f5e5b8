#include "indexing.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <tuple>

#include "narrow_kernels.h"
#include "parallel.h"

namespace normopt {
namespace {

template <class T>
void take_rows(const std::vector<Index>& sizes, const T* x, const Index* x_strides, const std::vector<Lookup>& lookups,
               T* y, const Index* y_strides, bool wraps, int threads) {
    constexpr Index kPiece = 1024;
    const Index last = sizes.size() - 1, pieces = ceil_div(sizes[last], kPiece);
    const Index rows = std::accumulate(sizes.begin(), sizes.end() - 1, Index(1), std::multiplies());
    const Index x_step = x_strides[last], y_step = y_strides[last];
    // As for a flip of the last axis, all rows may have the same offsets.
    const auto is_along_rows = [&](const Lookup& lookup) {
        for (Index axis = 0; axis < last; ++axis) {
            if (lookup.strides[axis] && sizes[axis] > 1) return false;
        }
        return true;
    };
    const bool repeats = std::all_of(lookups.begin(), lookups.end(), is_along_rows);
    parallel_for(rows * pieces, rows * sizes[last], threads, [&](Index begin, Index end) {
        std::vector<Index> point(sizes.size());
        for (Index axis = last - 1, rest = begin / pieces; axis >= 0; rest /= sizes[axis--]) {
            point[axis] = rest % sizes[axis];
        }
        point[last] = begin % pieces * kPiece;
        Index offsets[kPiece], shift = 0;
        bool scattered = false;
        for (Index task = begin; task < end; ++task) {
            const Index count = std::min(kPiece, sizes[last] - point[last]);
            if (task == begin || !repeats || pieces > 1) {
                std::tie(shift, scattered) = look_up(lookups, point, count, x_step, wraps, offsets);
            }
            const T* const from = x + offset_of(point, x_strides) + shift;
            T* const to = y + offset_of(point, y_strides);
            if (scattered) {
                for (Index i = 0, step = y_step; i < count; ++i) to[i * step] = from[offsets[i]];
            } else if (x_step == 1 && y_step == 1) {
                std::memmove(to, from, count * sizeof(T));
            } else {
                for (Index i = 0; i < count; ++i) to[i * y_step] = from[i * x_step];
            }
            point[last] += count;
            for (Index axis = last; axis && point[axis] == sizes[axis]; ++point[--axis]) point[axis] = 0;
        }
    });
}

// Neighbouring columns at once, as when each pixel of a map gets its class.
void first_extremes(const float* x, Index* y, Index terms, Index inner, Index columns, float sign) {
    for_vectors(columns, [&](Index c, auto lanes) NORMOPT_INLINE_LAMBDA {
        Floats best = load(x + c, lanes) * sign;
        Ints place{};
        for (int term = 1; term < terms; ++term) {
            const Floats value = load(x + term * inner + c, lanes) * sign;
            const Ints better = ~(value <= best) & (best == best);
            best = better ? value : best, place = better ? Ints{} + term : place;
        }
        for (Index i = 0; i < std::min<Index>(kLanes, columns - c); ++i) y[c + i] = place[i];
    });
}

Index first_extreme(const float* x, Index terms, float sign) {
    float best = x[0] * sign;
    Index place = 0;
    for (Index term = 0; term < terms; ++term) {
        const float value = x[term] * sign;
        if (value != value) return term;
        place = value > best ? term : place, best = value > best ? value : best;
    }
    return place;
}

// A term's place, below a number that is the less the earlier the term is to come.
using Ranked = std::uint64_t;

Ranked ranked(float value, bool nan_first, Index place) {
    std::uint32_t bits;
    value += 0.0f;  // since -0 ties with 0
    std::memcpy(&bits, &value, sizeof bits);
    const std::uint32_t rank = value != value ? (nan_first ? 0 : ~0u) : bits >> 31 ? bits : bits ^ 0x7fffffffu;
    return Ranked(rank) << 32 | place;
}

// By one byte of the rank after another, from the lowest.
void radix_sort(std::vector<Ranked>& terms, std::vector<Ranked>& spare) {
    std::uint32_t starts[4][256] = {};
    for (const Ranked term : terms) {
        for (int digit = 0; digit < 4; ++digit) ++starts[digit][term >> (32 + 8 * digit) & 255];
    }
    spare.resize(terms.size());
    for (int digit = 0; digit < 4; ++digit, terms.swap(spare)) {
        std::exclusive_scan(starts[digit], starts[digit] + 256, starts[digit], 0u);
        for (const Ranked term : terms) spare[starts[digit][term >> (32 + 8 * digit) & 255]++] = term;
    }
}

void bring_forward(std::vector<Ranked>& terms, std::vector<Ranked>& spare, Index count, Ties ties) {
    const auto select = [&](auto precedes) {
        const auto first = terms.begin(), end = terms.end();
        if (count * 64 <= Index(terms.size())) return std::partial_sort(first, first + count, end, precedes);
        std::nth_element(first, first + count - 1, end, precedes);
        if (ties != Ties::unsorted_topk) std::sort(first, first + count - 1, precedes);
    };
    const auto outranks = [](Ranked a, Ranked b) { return a >> 32 < b >> 32; };
    if (ties == Ties::topk || ties == Ties::unsorted_topk) return select(outranks);
    if (ties == Ties::stable && (terms.size() < 64 || count * 64 <= Index(terms.size()))) return select(std::less());
    if (terms.size() >= 64) {
        radix_sort(terms, spare);
        if (ties == Ties::stable ||
            std::adjacent_find(terms.begin(), terms.end(), std::not_fn(outranks)) == terms.end()) {
            return;
        }
        for (const Ranked term : terms) spare[std::uint32_t(term)] = term;  // back in their own order
        terms.swap(spare);
    }
    std::sort(terms.begin(), terms.end(), outranks);
}

}  // namespace

std::pair<Index, bool> look_up(const std::vector<Lookup>& lookups, const std::vector<Index>& point, Index count,
                               Index own_step, bool wraps, Index* __restrict offsets) {
    Index shift = 0;
    bool scattered = false;
    std::uint64_t outside = 0;
    for (const Lookup& lookup : lookups) {
        const Index *indices = lookup.indices + offset_of(point, lookup.strides), size = lookup.size;
        const auto offset = [&outside, size, wrap = wraps ? size : 0, step = lookup.step](Index given) {
            const std::uint64_t index = given + (given < 0 ? wrap : 0);
            outside |= index >= std::uint64_t(size);
            return (index < std::uint64_t(size) ? Index(index) : 0) * step;
        };
        with_count<0, 1>(lookup.strides[point.size() - 1], [&](auto step) {
            if (!step) return void(shift += offset(*indices));
            for (Index i = 0; !scattered && i < count; ++i) offsets[i] = i * own_step + offset(indices[i * step]);
            for (Index i = 0; scattered && i < count; ++i) offsets[i] += offset(indices[i * step]);
            scattered = true;
        });
    }
    if (outside) throw Declined{"an index is out of range"};
    return {shift, scattered};
}

void take(const std::vector<Index>& sizes, const void* x, const Index* x_strides, const std::vector<Lookup>& lookups,
          void* y, const Index* y_strides, Index bytes, bool wraps, int threads) {
    const auto as = [&](auto element) {
        using T = decltype(element);
        take_rows(sizes, static_cast<const T*>(x), x_strides, lookups, static_cast<T*>(y), y_strides, wraps, threads);
    };
    bytes == 1 ? as(std::uint8_t{}) : bytes == 2 ? as(std::uint16_t{}) : bytes == 4 ? as(std::uint32_t{}) : as(Index{});
}

void top_k(const float* x, Index* y, Index outer, Index terms, Index inner, Index count, bool largest, bool nan_first,
           Ties ties, int threads) {
    constexpr Index kStrip = 256;
    const float sign = largest ? 1 : -1;
    const Index strips = ceil_div(inner, kStrip);
    nan_first |= largest;
    parallel_for(outer * strips, outer * terms * inner, threads, [=](Index begin, Index end) {
        std::vector<Ranked> order, spare;
        for (Index task = begin; task < end; ++task) {
            const Index first = task % strips * kStrip, columns = std::min(kStrip, inner - first);
            const float* const from = x + task / strips * terms * inner + first;
            Index* const to = y + task / strips * count * inner + first;
            if (count == 1 && nan_first && ties == Ties::stable) {
                inner == 1 ? void(*to = first_extreme(from, terms, sign))
                           : first_extremes(from, to, terms, inner, columns, sign);
                continue;
            }
            order.resize(terms);
            for (Index c = 0; c < columns; ++c) {
                for (Index term = 0; term < terms; ++term) {
                    order[term] = ranked(from[term * inner + c] * sign, nan_first, term);
                }
                bring_forward(order, spare, count, ties);
                for (Index n = 0; n < count; ++n) to[n * inner + c] = std::uint32_t(order[n]);
            }
        }
    });
}

}  // namespace normopt
