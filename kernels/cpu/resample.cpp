// Mixes the input's rows into one, which stays in the cache, and then that row's pixels.
#include <algorithm>

#include "buffer.h"
#include "gather.h"
#include "parallel.h"

namespace normopt {
namespace {

// y = the weighted sum of the runs of `count` values that position `at` reads, which lie `pitch` apart, over `divisor`.
NORMOPT_INLINE void mix(const Taps& taps, Index at, const float* x, Index pitch, float* y, Index count,
                        float divisor = 1) {
    const Index* span = taps.spans + 2 * at;
    const float* weights = taps.weights + at * taps.most;
    x += span[0] * pitch;
    with_count<1, 2, 3>(span[1], [&](auto reads) NORMOPT_INLINE_LAMBDA {
        for_vectors(count, [&](Index c, auto lanes) NORMOPT_INLINE_LAMBDA {
            Floats sum = broadcast(-0.0f);  // which keeps the sign of a zero that is only copied
            for (Index i = 0; i < reads; ++i) sum += load(x + i * pitch + c, lanes) * weights[i];
            store(y + c, divisor == 1 ? sum : sum / divisor, lanes);
        });
    });
}

// With few channels, a vector spans several pixels of the result, and each of its lanes has a tap of its own.
struct LaneTaps {
    LaneTaps(const Taps& taps, Index pixels, Index channels) : length(round_up(pixels * channels, kLanes)) {
        for (Index pixel = 0; pixel < pixels; ++pixel) most = std::max(most, taps.spans[2 * pixel + 1]);
        if (most > 4) most = 0;
        offsets.resize(most * length, -1), weights.resize(most * length, -0.0f);
        for (Index pixel = 0; most && pixel < pixels; ++pixel) {
            for (Index i = 0; i < taps.spans[2 * pixel + 1]; ++i) {
                for (Index c = 0, at = i * length + pixel * channels; c < channels; ++c) {
                    offsets[at + c] = (taps.spans[2 * pixel] + i) * channels + c;
                    weights[at + c] = taps.weights[pixel * taps.most + i];
                }
            }
        }
    }

    void mix(const float* x, float* y, Index count) const {
        for_vectors(count, [&](Index c, auto lanes) NORMOPT_INLINE_LAMBDA {
            Floats sum = broadcast(-0.0f);
            for (Index at = c; at < most * length; at += length) {
                sum += gathered(x, read<Ints>(&offsets[at], Full{})) * load(&weights[at]);
            }
            store(y + c, sum, lanes);
        });
    }

    Index length, most = 0;  // none if there are too many
    std::vector<std::int32_t> offsets;
    std::vector<float> weights;
};

}  // namespace

void resample(const float* x, float* y, Index batch, Index height, Index width, Index channels, Index out_height,
              Index out_width, Index x_pitch, Index y_pitch, Taps down, Taps across, int threads) {
    const Index elements = batch * channels * (height * width + out_height * out_width);
    const bool is_narrow = channels <= kLanes / 4 && y_pitch == channels && !down.divisors && !across.divisors;
    const LaneTaps lane_taps(across, is_narrow ? out_width : 0, channels);
    parallel_for(batch * out_height, elements, threads, [=, &lane_taps](Index begin, Index end) {
        const Buffer mixed(width * channels);
        const Index runs = x_pitch == channels ? 1 : width;
        for (Index line = begin; line < end; ++line) {
            const float* image = x + line / out_height * height * width * x_pitch;
            for (Index run = 0; run < runs; ++run) {
                mix(down, line % out_height, image + run * x_pitch, width * x_pitch, mixed.data() + run * channels,
                    width * channels / runs);
            }
            if (lane_taps.most) {
                lane_taps.mix(mixed.data(), y + line * out_width * channels, out_width * channels);
                continue;
            }
            const float line_divisor = down.divisors ? down.divisors[line % out_height] : 1;
            for (Index pixel = 0; pixel < out_width; ++pixel) {
                const float divisor = line_divisor * (across.divisors ? across.divisors[pixel] : 1);
                mix(across, pixel, mixed.data(), channels, y + (line * out_width + pixel) * y_pitch, channels, divisor);
            }
        }
    });
}

}  // namespace normopt
