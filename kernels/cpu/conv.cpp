// Packs weights, and chooses how to convolve.
#include "conv.h"

#include <cmath>

#include "buffer.h"
#include "meter.h"
#include "product.h"
#include "transpose.h"

namespace normopt {
namespace {

// From [columns, depth] to [depth, width], with zeros in the columns that are left over.
void transpose(const float* from, float* to, Index columns, Index width, Index depth) {
    const Index whole = depth / kLanes * kLanes;
    // Along the depth first: a processor can fetch ahead in a vector's worth of columns, but not in a whole panel's.
    for (Index n = 0; n < width; n += kLanes) {
        for (Index k = 0; k < whole; k += kLanes) {
            Floats square[kLanes];
            NORMOPT_UNROLL for (int i = 0; i < kLanes; ++i) {
                square[i] = n + i < columns ? load(from + (n + i) * depth + k, Full{}) : Floats{};
            }
            transpose_square(square);
            NORMOPT_UNROLL for (int i = 0; i < kLanes; ++i) store(to + (k + i) * width + n, square[i], Full{});
        }
    }
    for (Index k = whole; k < depth; ++k) {
        for (Index n = 0; n < width; ++n) to[k * width + n] = n < columns ? from[n * depth + k] : 0.0f;
    }
}

void copy_to_channels_last(const Conv& conv, float* to) {
    const Index pixels = conv.shape.in_pixels() / conv.shape.batch, channels = conv.shape.channels;
    constexpr Index kRun = 256;  // pixels
    const Index runs = ceil_div(pixels, kRun), count = conv.shape.batch * runs;
    parallel_for(count, count * kRun * channels, conv.threads, [&](Index begin, Index end) {
        for (Index i = begin; i < end; ++i) {
            const Index image = i / runs * pixels * channels, first = i % runs * kRun;
            const Index length = std::min(kRun, pixels - first), plane = pixels;
            const float* __restrict in = conv.x + image + first;
            float* __restrict out = to + image + first * channels;
            with_count<3, 4>(channels, [=](auto width) NORMOPT_INLINE_LAMBDA {
                for (Index p = 0; p < length; ++p) {
                    for (Index c = 0; c < width; ++c) out[p * width + c] = in[c * plane + p];
                }
            });
        }
    });
}

void convolve_nothing(const Conv& conv) {
    const ConvShape& s = conv.shape;
    const std::vector<float> zeros(s.out_channels);
    share_items(conv, s.out_pixels() / s.out_width, s.out_pixels() * s.out_channels, [&] {
        return [&](Index line, Index end, Totals totals) {
            for (; line < end; ++line) {
                const Epilogue out = conv.at(line * s.out_width, 0);
                finish(out, zeros.data(), 0, s.out_width, s.out_channels);
                totals.add(out, 0, s.out_width, s.out_channels);
            }
        };
    });
}

auto choose(const Conv& conv, bool winograd) {
    const ConvShape& s = conv.shape;
    if (!s.taps()) return convolve_nothing;
    if (s.is_depthwise()) return convolve_depthwise;
    if (conv.in) return convolve_directly;
    const double turning = conv.planar ? 2.0 * kLanes * s.in_pixels() * s.channels : 0;
    const double direct = direct_cost(s), by_winograd = winograd ? winograd_cost(s) / 0.8 : INFINITY;
    if (planes_cost(s, conv.planar) < std::min(direct, by_winograd) + turning) return convolve_by_planes;
    return by_winograd < direct ? convolve_by_winograd : convolve_directly;
}

}  // namespace

Index packed_conv_size(const ConvShape& s) {
    const Index groups = s.is_depthwise() ? 1 : s.groups;
    return groups * round_up(s.out_channels / groups, kLanes) * Panel::depth(s);
}

void pack_conv_weight(const ConvShape& s, const float* weight, float* packed, int threads) {
    const Index depth = Panel::depth(s);
    if (s.is_depthwise()) return pack_depthwise(s, weight, packed);
    parallel_for(Panel::count(s), s.out_channels * depth, threads, [&](Index begin, Index end) {
        for (Index i = begin; i < end; ++i) {
            const Panel panel(s, i);
            transpose(weight + panel.column * depth, packed + panel.offset, panel.columns, panel.width, depth);
        }
    });
}

void convolve(Conv conv, bool winograd) {
    ConvShape& s = conv.shape;
    conv.threads = useful_threads(conv.threads);
    if (s.is_pointwise() && !s.y_column) {  // one long line; or for planes, one for each sample
        const Index samples = conv.planar ? s.batch : 1;
        s.width = s.out_width = s.in_pixels() / samples, s.batch = samples;
        s.frames = s.out_frames = s.height = s.out_height = 1;
    }
    const auto run = choose(conv, winograd);
    if (!conv.planar || run == convolve_by_planes) return run(conv);

    const Buffer copy(s.in_pixels() * s.channels);
    copy_to_channels_last(conv, copy.data());
    conv.x = copy.data(), conv.planar = false, s.x_pitch = s.channels;
    run(conv);
}

}  // namespace normopt
