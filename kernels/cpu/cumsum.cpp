#include <algorithm>
#include <functional>

#include "parallel.h"

namespace normopt {
namespace {

template <class Join>
void scan(const float* x, float* y, Index outer, Index terms, Index inner, double start, Join join, int threads) {
    constexpr Index kStrip = 256;
    const Index strips = ceil_div(inner, kStrip);
    parallel_for(outer * strips, outer * terms * inner, threads, [=](Index begin, Index end) {
        double sums[kStrip];
        for (Index row = begin; inner == 1 && row < end; ++row) {
            double sum = start;
            for (Index at = row * terms; at < (row + 1) * terms; ++at) y[at] = sum = join(sum, x[at]);
        }
        for (Index task = begin; inner > 1 && task < end; ++task) {
            const Index first = task % strips * kStrip, columns = std::min(kStrip, inner - first);
            std::fill_n(sums, columns, start);
            for (Index term = 0; term < terms; ++term) {
                const Index at = (task / strips * terms + term) * inner + first;
                for (Index c = 0; c < columns; ++c) y[at + c] = sums[c] = join(sums[c], x[at + c]);
            }
        }
    });
}

}  // namespace

void cumsum(const float* x, float* y, Index outer, Index terms, Index inner, bool products, int threads) {
    products ? scan(x, y, outer, terms, inner, 1, std::multiplies<double>(), threads)
             : scan(x, y, outer, terms, inner, 0, std::plus<double>(), threads);
}

}  // namespace normopt
