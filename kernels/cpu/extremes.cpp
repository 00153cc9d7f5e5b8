// The largest or the least of some terms. A NaN among them is the result, as in torch.
#include <algorithm>
#include <cmath>

#include "parallel.h"

namespace normopt {
namespace {

// Of values times a sign, so that it finds the least too.
struct Largest {
    NORMOPT_INLINE void see(Floats value) { most = at_least(most, value), undefined |= value != value; }
    NORMOPT_INLINE Floats result() const { return Floats(Ints(most) | undefined); }  // all bits set is a NaN

    Floats most = broadcast(-INFINITY);
    Ints undefined{};
};

float extreme_of_row(const float* x, Index terms, float sign) {
    Largest found;
    for_vectors(terms, [&](Index i, auto lanes) NORMOPT_INLINE_LAMBDA {
        found.see(pad(load(x + i, lanes) * sign, broadcast(-INFINITY), lanes));
    });
    int undefined = 0;
    for (int lane = 0; lane < kLanes; ++lane) undefined |= found.undefined[lane];
    return undefined ? NAN : largest(found.most) * sign;
}

}  // namespace

void reduce_extreme(const float* x, float* y, Index outer, Index terms, Index inner, bool largest, int threads) {
    // A strip's results wait in y, and in the first-level cache, while a few terms at a time pass by.
    constexpr Index kStrip = 1024, kAtOnce = 8;
    const float sign = largest ? 1 : -1;
    const Index strips = ceil_div(inner, kStrip);
    parallel_for(outer * strips, outer * terms * inner, threads, [=](Index begin, Index end) {
        for (Index i = begin; i < end; ++i) {
            const Index first = i % strips * kStrip;
            const float* const from = x + i / strips * terms * inner + first;
            float* const to = y + i / strips * inner + first;
            if (inner == 1) *to = extreme_of_row(from, terms, sign);
            for (Index done = 0; inner > 1 && done < terms; done += kAtOnce) {
                for_vectors(std::min(kStrip, inner - first), [&](Index c, auto lanes) NORMOPT_INLINE_LAMBDA {
                    Largest found;
                    if (done) found.see(load(to + c, lanes) * sign);
                    for (Index term = done; term < std::min(terms, done + kAtOnce); ++term) {
                        found.see(load(from + term * inner + c, lanes) * sign);
                    }
                    store(to + c, found.result() * sign, lanes);
                });
            }
        }
    });
}

}  // namespace normopt
