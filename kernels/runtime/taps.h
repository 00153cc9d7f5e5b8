// How `resample` maps one axis, by the conventions and the float32 index arithmetic of torch's CPU operators.
#pragma once

#include "step.h"

namespace normopt::runtime {

// The memory behind a `Taps`.
struct TapTable {
    Taps taps() const { return {spans.data(), weights.data(), most, divisors.empty() ? nullptr : divisors.data()}; }

    std::vector<Index> spans;
    std::vector<float> weights, divisors;
    Index most = 0;
};

class AxisMap {
public:
    AxisMap(Fields& fields, const char* name);

    // `result_sides` is the result's height plus its width, by which torch chooses among its kernels.
    TapTable taps(const Bound& bound, Index inputs, Index outputs, Index result_sides) const;

private:
    enum Mode {
        nearest,
        nearest_exact,
        linear,
        cubic,
        linear_antialias,
        cubic_antialias,
        average,
        adaptive_average,
        reflect,
        replicate
    };

    float ratio(Index inputs, Index outputs) const;
    float position(float ratio, Index output) const;
    Index nearest_to(Index output, Index inputs, Index outputs, bool small) const;
    TapTable interpolated(Index inputs, Index outputs) const;
    TapTable antialiased(Index inputs, Index outputs) const;
    TapTable averaged(const Bound& bound, Index inputs, Index outputs) const;

    Mode mode_;
    double scale_ = 0;
    bool align_corners_ = false, counts_padding_ = false;
    Size window_{}, stride_{}, before_{};
};

}  // namespace normopt::runtime
