#include "indexing.h"

#include <algorithm>
#include <cmath>
#include <numeric>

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
    const auto offset = [wraps](Index index, const Lookup& lookup) {
        index += wraps && index < 0 ? lookup.size : 0;
        if (index < 0 || index >= lookup.size) throw Declined{"an index is out of range"};
        return index * lookup.step;
    };
    parallel_for(rows * pieces, rows * sizes[last], threads, [&](Index begin, Index end) {
        std::vector<Index> point(sizes.size());
        Index offsets[kPiece];
        for (Index task = begin; task < end; ++task) {
            point[last] = task % pieces * kPiece;
            for (Index axis = last - 1, rest = task / pieces; axis >= 0; rest /= sizes[axis--]) {
                point[axis] = rest % sizes[axis];
            }
            const auto start = [&](const Index* strides) {
                return std::inner_product(point.begin(), point.end(), strides, Index(0));
            };
            const Index count = std::min(kPiece, sizes[last] - point[last]);
            const T* from = x + start(x_strides);
            T* const to = y + start(y_strides);
            bool scattered = false;
            for (const Lookup& lookup : lookups) {
                const Index *indices = lookup.indices + start(lookup.strides), step = lookup.strides[last];
                if (!step) from += offset(*indices, lookup);
                for (Index i = 0; step && i < count; ++i) {
                    offsets[i] = (scattered ? offsets[i] : i * x_step) + offset(indices[i * step], lookup);
                }
                scattered |= step;
            }
            if (!scattered && x_step == 1 && y_step == 1) {
                std::memmove(to, from, count * sizeof(T));
            } else {
                for (Index i = 0; i < count; ++i) to[i * y_step] = from[scattered ? offsets[i] : i * x_step];
            }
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

}  // namespace

void take(const std::vector<Index>& sizes, const void* x, const Index* x_strides, const std::vector<Lookup>& lookups,
          void* y, const Index* y_strides, Index bytes, bool wraps, int threads) {
    const auto as = [&](auto element) {
        using T = decltype(element);
        take_rows(sizes, static_cast<const T*>(x), x_strides, lookups, static_cast<T*>(y), y_strides, wraps, threads);
    };
    bytes == 1 ? as(std::uint8_t{}) : bytes == 4 ? as(std::uint32_t{}) : as(Index{});
}

void top_k(const float* x, Index* y, Index outer, Index terms, Index inner, Index count, bool largest, bool nan_first,
           int threads) {
    constexpr Index kStrip = 256;
    const float sign = largest ? 1 : -1;
    const Index strips = ceil_div(inner, kStrip);
    nan_first |= largest;
    parallel_for(outer * strips, outer * terms * inner, threads, [=](Index begin, Index end) {
        std::vector<std::pair<float, Index>> ranked;
        const auto precedes = [=](const auto& a, const auto& b) {
            const bool a_nan = std::isnan(a.first), b_nan = std::isnan(b.first);
            if (a_nan != b_nan) return a_nan == nan_first;
            return a.first > b.first || (!(a.first < b.first) && a.second < b.second);
        };
        for (Index task = begin; task < end; ++task) {
            const Index first = task % strips * kStrip, columns = std::min(kStrip, inner - first);
            const float* const from = x + task / strips * terms * inner + first;
            Index* const to = y + task / strips * count * inner + first;
            if (count == 1 && nan_first) {
                inner == 1 ? void(*to = first_extreme(from, terms, sign))
                           : first_extremes(from, to, terms, inner, columns, sign);
                continue;
            }
            ranked.resize(terms);
            for (Index c = 0; c < columns; ++c) {
                for (Index term = 0; term < terms; ++term) ranked[term] = {from[term * inner + c] * sign, term};
                std::partial_sort(ranked.begin(), ranked.begin() + count, ranked.end(), precedes);
                for (Index n = 0; n < count; ++n) to[n * inner + c] = ranked[n].second;
            }
        }
    });
}

}  // namespace normopt
