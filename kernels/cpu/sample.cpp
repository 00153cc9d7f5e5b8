// Works out the taps of a vector of points at once. Then it mixes whole pixels where channels are neighbours, and
// otherwise gathers from one plane after another.
#include "sample.h"

#include <algorithm>

#include "functions.h"
#include "gather.h"
#include "narrow_kernels.h"
#include "parallel.h"

namespace normopt {
namespace {

// A pixel that each point reads. Its offset is negative if it lies outside the image, and so counts as 0.
struct Tap {
    Ints offset;
    Floats weight;
};

NORMOPT_INLINE Floats strided(const float* x, Index step, int count) {
    if (step >= INT32_MAX / kLanes)
        return each_lane([=](int i) { return i < count ? x[i * step] : 0; }, lane_numbers());
    return gathered(x, lane_numbers() < count ? lane_numbers() * int(step) : ~Ints{});
}

NORMOPT_INLINE Floats brought_inside(const Sampling& s, Floats at, float side) {
    if (s.outside == Outside::zeros) return at;
    if (s.outside == Outside::reflection) {
        const float low = s.units == Units::edges ? -0.5f : 0, period = 2 * (s.units == Units::edges ? side : side - 1);
        if (!period) return Floats{};
        const Floats far = abs(at - low), rest = far - truncated(far / period) * period;
        at = at_most(rest, period - rest) + low;
    }
    return at_most(at_least(at, Floats{}), broadcast(side - 1));
}

template <int count>
NORMOPT_INLINE void taps_along(const Sampling& s, int axis, Floats at, Tap (&taps)[count]) {
    const float side = s.sides[axis];
    if (s.units == Units::edges) at = (at + 1.0f) * (side / 2) - 0.5f;
    if (s.units == Units::centres) at = (at + 1.0f) * ((side - 1) / 2);
    if (!all_lanes(abs(at) < INFINITY)) throw Declined{"a coordinate to sample at is not finite"};
    if (count < 4) at = brought_inside(s, at, side);
    const Floats first = count == 1 ? nearest_whole(at) : rounded_down(at), t = at - first;
    constexpr float A = -0.75f;
    const auto near = [](Floats d) { return ((A + 2) * d - (A + 3)) * d * d + 1.0f; };
    const auto far = [](Floats d) { return ((A * d - 5 * A) * d + 8 * A) * d - 4 * A; };
    const Floats cubic[] = {far(t + 1.0f), near(t), near(1.0f - t), far(2.0f - t)};
    NORMOPT_UNROLL for (int i = 0; i < count; ++i) {
        const Floats place = count < 4 ? first + float(i) : brought_inside(s, first + float(i - 1), side);
        const Ints inside = (place >= 0.0f) & (place < side);
        const Ints index = __builtin_convertvector(inside ? place : Floats{}, Ints);
        taps[i].offset = index * int(s.x_strides[1 + axis]) | ~inside;
        taps[i].weight = count == 1 ? broadcast(1.0f) : count == 4 ? cubic[i] : i ? t : 1.0f - t;
    }
}

// Writes `count` to the power of `rank` taps.
template <int rank, int count>
NORMOPT_INLINE void find_taps(const Sampling& s, const float* grid, Floats gain, int points, Tap* taps) {
    taps[0] = {Ints{}, gain};
    int found = 1;
    NORMOPT_UNROLL for (int axis = 0; axis < rank; ++axis, found *= count) {
        Tap own[count];
        taps_along(s, axis, strided(grid + (rank - 1 - axis) * s.grid_strides[3], s.grid_strides[1], points), own);
        NORMOPT_UNROLL for (int i = found * count - 1; i >= 0; --i) {
            const Tap a = taps[i / count], b = own[i % count];
            taps[i] = {(a.offset + b.offset) | (a.offset | b.offset) >> 31, a.weight * b.weight};
        }
    }
}

void mix_pixels(const Sampling& s, const std::vector<Tap>& taps, const float* x, float* y, int points) {
    static const float zeros[2 * kLanes] = {};
    for (int point = 0; point < points; ++point, y += s.y_strides[1]) {
        const auto mix = [&](Index c, auto vectors, auto lanes) NORMOPT_INLINE_LAMBDA {
            Floats sums[vectors] = {};
            for (const Tap& tap : taps) {
                const float* const from = tap.offset[point] < 0 ? zeros : x + c + tap.offset[point];
                for (int i = 0; i < vectors; ++i) sums[i] += load(from + i * kLanes, lanes) * tap.weight[point];
            }
            for (int i = 0; i < vectors; ++i) store(y + c + i * kLanes, sums[i], lanes);
        };
        Index c = 0;
        for (; c + 2 * kLanes <= s.channels; c += 2 * kLanes) mix(c, std::integral_constant<int, 2>{}, Full{});
        for_vectors(s.channels - c, [&](Index i, auto lanes)
                                        NORMOPT_INLINE_LAMBDA { mix(c + i, std::integral_constant<int, 1>{}, lanes); });
    }
}

void mix_planes(const Sampling& s, const std::vector<Tap>& taps, const float* x, float* y, int points) {
    for (Index c = 0; c < s.channels; ++c) {
        Floats sum{};
        for (const Tap& tap : taps) sum += gathered(x + c * s.x_strides[s.rank + 1], tap.offset) * tap.weight;
        float* const to = y + c * s.y_strides[2];
        if (s.y_strides[1] == 1 && points == kLanes) {
            store(to, sum);
        } else {
            for (int i = 0; i < points; ++i) to[i * s.y_strides[1]] = sum[i];
        }
    }
}

template <int rank, int count>
void sample_with(const Sampling& s, const float* x, const float* grid, const float* gains, float* y, int threads) {
    constexpr int kTaps = count * count * (rank == 3 ? count : 1);
    const Index vectors = ceil_div(s.points, kLanes), work = s.batch * s.points * s.terms * (s.channels + 8);
    const bool by_pixels = s.channels > 2 && s.x_strides[rank + 1] == 1 && s.y_strides[2] == 1;
    parallel_for(s.batch * vectors, work, threads, [&](Index begin, Index end) {
        std::vector<Tap> taps(s.terms * kTaps);
        for (Index task = begin; task < end; ++task) {
            const Index item = task / vectors, first = task % vectors * kLanes;
            const int points = std::min<Index>(kLanes, s.points - first);
            const auto start = [=](const Index* strides) { return item * strides[0] + first * strides[1]; };
            for (Index term = 0; term < s.terms; ++term) {
                const Index* steps = s.gain_strides;
                const Floats gain =
                    gains ? strided(gains + start(steps) + term * steps[2], steps[1], points) : broadcast(1.0f);
                const float* const places = grid + start(s.grid_strides) + term * s.grid_strides[2];
                find_taps<rank, count>(s, places, gain, points, &taps[term * kTaps]);
            }
            (by_pixels ? mix_pixels : mix_planes)(s, taps, x + item * s.x_strides[0], y + start(s.y_strides), points);
        }
    });
}

}  // namespace

void sample(const Sampling& s, const float* x, const float* grid, const float* gains, float* y, int threads) {
    constexpr decltype(&sample) kKernels[2][3] = {{sample_with<2, 1>, sample_with<2, 2>, sample_with<2, 4>},
                                                  {sample_with<3, 1>, sample_with<3, 2>}};
    kKernels[s.rank - 2][int(s.interpolation)](s, x, grid, gains, y, threads);
}

}  // namespace normopt
