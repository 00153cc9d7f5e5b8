// The statistics that a norm needs of a convolution's results, taken while those are in the first-level cache.
#pragma once

#include "balance.h"
#include "conv.h"
#include "doubles.h"

namespace normopt {

// One part's totals: for each channel the sum, and `pitch` further on the sum of squares. Null takes none.
struct Totals {
    // The results that `out` has just written, from this channel on.
    NORMOPT_INLINE void add(const Epilogue& out, Index channel, Index rows, Index columns) const {
        if (sums) add_rows(out.y, out.stride, sums + channel, rows, columns);
    }

    double* sums = nullptr;
    Index pitch = 0;

private:
    void add_rows(const float* y, Index stride, double* to, Index rows, Index columns) const;
};

// The work is cut into parts by the shape alone, each with totals of its own, so that the threads decide no sum's
// order.
class Meter {
public:
    Meter(Index pixels, Index channels);

    // Whether so large a sample would have left the cores' own caches by the time that a norm read it.
    static bool pays(Index pixels, Index channels);

    Index parts() const { return parts_; }
    Totals part(Index i) { return {&totals_[2 * i * pitch_], pitch_}; }

    // Writes each channel's mean, and then each one's sum of squared deviations from that; or NaN, if they cancel.
    void read(double* moments) const;

private:
    static constexpr Index kMostLanes = 16;  // the runtime makes it, for any build

    const Index pixels_, channels_, pitch_, parts_;
    std::vector<double> totals_;
};

// `balanced_for` on a convolution's items, whose workers also take the `Totals` to add their results to. With a meter,
// the items must not depend on the number of threads.
template <class Start>
void share_items(const Conv& conv, Index items, Index work, const Start& start) {
    const Index count = conv.meter ? std::min(items, conv.meter->parts()) : items;
    balanced_for(count, work, conv.threads, [&] {
        return [&conv, items, count, worker = start()](Index begin, Index end) mutable {
            if (!conv.meter) return worker(begin, end, Totals{});
            for (Index i = begin; i < end; ++i) worker(items * i / count, items * (i + 1) / count, conv.meter->part(i));
        };
    });
}

}  // namespace normopt
