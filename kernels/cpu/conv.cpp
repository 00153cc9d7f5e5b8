// Packs weights, and chooses how to convolve.
#include "conv.h"

#include <utility>

#include "buffer.h"
#include "parallel.h"
#include "windows.h"

namespace normopt {
namespace {

bool is_depthwise(const ConvShape& s) { return s.groups == s.channels && s.groups == s.out_channels && s.groups > 1; }

// The lanes of a and b in turn, from lane `first` of each.
template <int first, int... lane>
NORMOPT_INLINE Floats interleave(Floats a, Floats b, std::integer_sequence<int, lane...>) {
#ifdef __clang__
    return __builtin_shufflevector(a, b, (first + lane / 2 + lane % 2 * kLanes)...);
#else
    return __builtin_shuffle(a, b, Ints{(first + lane / 2 + lane % 2 * kLanes)...});
#endif
}

// Each pass moves one bit of an element's row into its lane, and one of its lane into its row.
NORMOPT_INLINE void transpose_square(Floats (&rows)[kLanes]) {
    constexpr int kHalf = kLanes / 2;
    constexpr std::make_integer_sequence<int, kLanes> lanes;
    NORMOPT_UNROLL for (int pass = 0; pass < __builtin_ctz(kLanes); ++pass) {
        Floats mixed[kLanes];
        NORMOPT_UNROLL for (int i = 0; i < kHalf; ++i) {
            mixed[2 * i] = interleave<0>(rows[i], rows[i + kHalf], lanes);
            mixed[2 * i + 1] = interleave<kHalf>(rows[i], rows[i + kHalf], lanes);
        }
        NORMOPT_UNROLL for (int i = 0; i < kLanes; ++i) rows[i] = mixed[i];
    }
}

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
    const Index pixels = conv.shape.height * conv.shape.width, channels = conv.shape.channels;
    constexpr Index kRun = 16;  // pixels, which are one line of the cache
    const Index runs = ceil_div(pixels, kRun), count = conv.shape.batch * runs;
    parallel_for(count, count * kRun * channels, conv.threads, [&](Index begin, Index end) {
        for (Index i = begin; i < end; ++i) {
            const Index image = i / runs * pixels * channels, first = i % runs * kRun;
            for (Index c = 0; c < channels; ++c) {
                for (Index p = first; p < std::min(pixels, first + kRun); ++p) {
                    to[image + p * channels + c] = conv.x[image + c * pixels + p];
                }
            }
        }
    });
}

}  // namespace

Index packed_conv_size(ConvShape s) {
    const Index groups = is_depthwise(s) ? 1 : s.groups;
    return groups * round_up(s.out_channels / groups, kLanes) * Panel::depth(s);
}

void pack_conv_weight(ConvShape s, const float* weight, float* packed, int threads) {
    const Index depth = Panel::depth(s);
    if (is_depthwise(s)) return pack_depthwise(s, weight, packed);
    parallel_for(Panel::count(s), s.out_channels * depth, threads, [&](Index begin, Index end) {
        for (Index i = begin; i < end; ++i) {
            const Panel panel(s, i);
            transpose(weight + panel.column * depth, packed + panel.offset, panel.columns, panel.width, depth);
        }
    });
}

void conv2d(ConvShape s, const float* x, bool channels_last, const float* packed, const float* bias,
            const float* residual, float* y, Activation act, bool winograd, int threads) {
    threads = useful_threads(threads);
    if (!s.x_pitch || !channels_last) s.x_pitch = s.channels;
    const auto or_dense = [&](Index pitch) { return pitch ? pitch : s.out_channels; };
    Conv conv{
        s, x, packed, {bias, residual, y, or_dense(s.other_pitch), or_dense(s.y_pitch), act, Join(s.join)}, threads};
    const auto run = is_depthwise(s)                ? convolve_depthwise
                     : winograd && winograd_pays(s) ? convolve_by_winograd
                                                    : convolve_directly;
    conv.planar = !channels_last && run == convolve_directly && Windows::is_thin(s);
    if (channels_last || conv.planar) return run(conv);

    const Buffer copy(s.batch * s.height * s.width * s.channels);
    copy_to_channels_last(conv, copy.data());
    conv.x = copy.data();
    run(conv);
}

}  // namespace normopt
