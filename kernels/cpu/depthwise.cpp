// One filter per channel. A vector holds neighbouring channels, and a tile of output pixels shares its loads.
//
// Where the channels or a row's pixels do not fill the last vector or tile, that one overlaps the one before.
#include <algorithm>

#include "meter.h"

namespace normopt {
namespace {

constexpr int kLines = kRegisters >= 32 ? 2 : 1, kMostPixels = 8;
// The channels of a tile whose sums wait on the stack for `finish`.
constexpr Index kBlock = 128, kSumsPitch = kBlock + 2 * kLanes;

// Up to kLines lines of output pixels. y = act(sums + bias), where the activation is not a costly one.
struct Tile {
    const float* image;            // that the first frame of the kernel reads, of those that read one
    Index first_frame, end_frame;  // of the kernel
    Index top, left, lines;        // the first two in the input
    const float* bias;
    Activation act;
    float* y;  // at channel `origin`
    Index origin, pitch, line_pitch;
};

Index first_channel(Index vector, Index channels) {
    return std::max<Index>(0, std::min(vector * kLanes, channels - kLanes));
}

template <int pixels, class Lanes>
NORMOPT_INLINE void write_line(const Tile& tile, Floats (&sums)[pixels], Index line, Index c, Lanes lanes) {
    const auto apply = [&](auto function) NORMOPT_INLINE_LAMBDA {
        in_turn(sums, [&](int i) NORMOPT_INLINE_LAMBDA { return function.forward(sums[i]); });
    };
    if (tile.bias) {
        const Floats bias = load(tile.bias + c, lanes);
        in_turn(sums, [&](int i) NORMOPT_INLINE_LAMBDA { return sums[i] + bias; });
    }
    with_cheap_activation(tile.act, apply);
    float* to = tile.y + line * tile.line_pitch + (c - tile.origin);
    NORMOPT_UNROLL for (int i = 0; i < pixels; ++i, to = opaque(to + tile.pitch)) store(to, sums[i], lanes);
}

// `kernel` and `stride` are those along the width. The padding is at most half a kernel, and there is no dilation.
template <int kernel, int stride, int pixels>
void convolve_tile(const Conv& conv, const Tile& given, Index first_vector, Index end_vector) {
    constexpr int kSpan = (pixels - 1) * stride + kernel;
    const ConvShape& s = conv.shape;
    const Tile tile = given;
    const Index pitch = s.x_pitch, height = s.kernel_height, shift = s.stride_height;
    const Index first_column = -tile.left, end_column = s.width - tile.left;
    const Index first_tap = std::max<Index>(0, -tile.top);
    const Index end_tap = std::min(height + (tile.lines - 1) * shift, s.height - tile.top);
    const Index spacing = s.dilation_frames * s.height * s.width * pitch;
    const Index second = tile.lines > 1 ? shift : end_tap;  // the first tap that the second line reads
    for (Index vector = first_vector; vector < end_vector; ++vector) {
        const Index c = first_channel(vector, s.channels);
        Floats upper[pixels], lower[pixels];
        NORMOPT_UNROLL for (int i = 0; i < pixels; ++i) upper[i] = lower[i] = Floats{};
        const float* image = tile.image;
        Index first_row = (vector * s.kernel_frames + tile.first_frame) * height;  // of the weights
        const auto add_rows = [&](Index tap, Index end, auto to_upper, auto to_lower) NORMOPT_INLINE_LAMBDA {
            _Pragma("GCC unroll 1") for (; tap < end; ++tap) {
                const float* weights = conv.weights + (first_row + tap) * kernel * kLanes;
                Floats above[kernel], below[kernel];
                NORMOPT_UNROLL for (int k = 0; k < kernel; ++k) {
                    if (to_upper) above[k] = load(weights + k * kLanes);
                    if (to_lower) below[k] = load(weights + (k - shift * kernel) * kLanes);
                }
                const float* x = image + (((tile.top + tap) * s.width + tile.left) * pitch + c);
                NORMOPT_UNROLL for (int j = 0; j < kSpan; ++j, x = opaque(x + pitch)) {
                    if (j < kernel / 2 && j < first_column) continue;
                    if (j >= kSpan - kernel / 2 && j >= end_column) continue;
                    const Floats value = settled(load(x));
                    NORMOPT_UNROLL for (int i = 0; i < pixels; ++i) {
                        const int k = j - i * stride;
                        if (k < 0 || k >= kernel) continue;
                        if (to_upper) upper[i] = settled(upper[i] + value * above[k]);
                        if (to_lower) lower[i] = settled(lower[i] + value * below[k]);
                    }
                }
            }
        };
        for (Index left = tile.end_frame - tile.first_frame; left > 0; --left, first_row += height) {
            add_rows(first_tap, std::min({second, height, end_tap}), std::true_type{}, std::false_type{});
            if constexpr (kLines > 1) {
                add_rows(std::max(first_tap, second), std::min(height, end_tap), std::true_type{}, std::true_type{});
                add_rows(std::max({first_tap, second, height}), end_tap, std::false_type{}, std::true_type{});
            }
            if (left > 1) image += spacing;
        }
        write_line(tile, upper, 0, c, Full{});
        if (kLines > 1 && tile.lines > 1) write_line(tile, lower, 1, c, Full{});
    }
}

template <int pixels>
void convolve_any_tile(const Conv& conv, const Tile& tile, Index first_vector, Index end_vector) {
    const ConvShape& s = conv.shape;
    const auto convolve = [&](Index vector, Index line, auto lanes) NORMOPT_INLINE_LAMBDA {
        const Index c = first_channel(vector, s.channels);
        Floats sums[pixels];
        NORMOPT_UNROLL for (Floats& sum : sums) sum = Floats{};
        for (Index frame = tile.first_frame; frame < tile.end_frame; ++frame) {
            for (Index down = 0; down < s.kernel_height; ++down) {
                const Index row = tile.top + line * s.stride_height + down * s.dilation_height;
                if (row < 0 || row >= s.height) continue;
                const Index tap = ((vector * s.kernel_frames + frame) * s.kernel_height + down) * s.kernel_width;
                const Index image = (frame - tile.first_frame) * s.dilation_frames;
                const float* x = tile.image + (image * s.height + row) * s.width * s.x_pitch + c;
                for (Index k = 0; k < s.kernel_width; ++k) {
                    const Floats w = load(conv.weights + (tap + k) * kLanes);
                    NORMOPT_UNROLL for (int i = 0; i < pixels; ++i) {
                        const std::uint64_t column = tile.left + i * s.stride_width + k * s.dilation_width;
                        if (column < std::uint64_t(s.width)) sums[i] += load(x + column * s.x_pitch, lanes) * w;
                    }
                }
            }
        }
        write_line(tile, sums, line, c, lanes);
    };
    for (Index line = 0; line < tile.lines; ++line) {
        for (Index vector = first_vector; vector < end_vector; ++vector) {
            s.channels < kLanes ? convolve(0, line, Partial{int(s.channels)}) : convolve(vector, line, Full{});
        }
    }
}

struct Tiler {
    void (*convolve)(const Conv&, const Tile&, Index, Index);
    Index pixels;
};

template <int kernel, int stride>
Tiler tiler_for(Index width) {
    const auto cost = [=](Index pixels) { return pixels > width ? INT32_MAX : ceil_div(width, pixels) * (pixels + 2); };
    if (cost(4) < std::min(cost(7), cost(8))) return {convolve_tile<kernel, stride, 4>, 4};
    return cost(7) < cost(8) ? Tiler{convolve_tile<kernel, stride, 7>, 7} : Tiler{convolve_tile<kernel, stride, 8>, 8};
}

Tiler tiler_for(const ConvShape& s) {
    const Index pad_right = (s.out_width - 1) * s.stride_width + s.kernel_width - s.pad_left - s.width;
    if (s.out_width < 4) return {convolve_any_tile<1>, 1};
    if (s.dilation_height * s.dilation_width == 1 && s.channels >= kLanes &&
        std::max(s.pad_left, pad_right) <= s.kernel_width / 2) {
        const auto is = [&](Index kernel, Index stride) {
            return s.kernel_width == kernel && s.stride_width == stride;
        };
        if (is(1, 1)) return tiler_for<1, 1>(s.out_width);
        if (is(3, 1)) return tiler_for<3, 1>(s.out_width);
        if (is(3, 2)) return tiler_for<3, 2>(s.out_width);
        if (is(5, 1)) return tiler_for<5, 1>(s.out_width);
        if (is(5, 2)) return tiler_for<5, 2>(s.out_width);
        if (is(7, 1)) return tiler_for<7, 1>(s.out_width);
    }
    return s.out_width < 7 ? Tiler{convolve_any_tile<4>, 4} : Tiler{convolve_any_tile<7>, 7};
}

// Lines [line, end_line) of the batch. A range of vectors never starts at one that overlaps.
void convolve_lines(const Conv& conv, Index line, Index end_line, Index first_vector, Index end_vector, Totals totals) {
    const ConvShape& s = conv.shape;
    const Tiler tiler = tiler_for(s);
    const bool in_registers = !conv.out.residual && !conv.out.slope && !is_costly(conv.out.act);
    alignas(64) float sums[kLines][kMostPixels * kSumsPitch];
    Tile tile{};
    for (; line < end_line; line += tile.lines) {
        const Index row = line % s.out_height, image = line / s.out_height;
        tile.first_frame = 0, tile.end_frame = s.kernel_frames;
        while (tile.first_frame < tile.end_frame && s.source_image(image, tile.first_frame) < 0) ++tile.first_frame;
        while (tile.first_frame < tile.end_frame && s.source_image(image, tile.end_frame - 1) < 0) --tile.end_frame;
        tile.image =
            conv.x + std::max<Index>(0, s.source_image(image, tile.first_frame)) * s.height * s.width * s.x_pitch;
        tile.top = row * s.stride_height - s.pad_top;
        tile.lines = std::min<Index>({kLines, end_line - line, s.out_height - row});
        for (Index done = 0; done < s.out_width; done += tiler.pixels) {
            const Index pixel = std::min(done, s.out_width - tiler.pixels);
            tile.left = pixel * s.stride_width - s.pad_left;
            if (in_registers) {
                tile.bias = conv.out.bias, tile.act = conv.out.act;
                const Epilogue out = conv.at(line * s.out_width + pixel, 0);
                tile.y = out.y, tile.pitch = out.stride;
                tile.line_pitch = (s.y_column ? s.y_line : s.out_width) * conv.out.stride;
                tiler.convolve(conv, tile, first_vector, end_vector);
                continue;
            }
            tile.y = sums[0], tile.pitch = kSumsPitch, tile.line_pitch = std::size(sums[0]);
            for (Index vector = first_vector, end; vector < end_vector; vector = end) {
                end = end_vector - vector > kSumsPitch / kLanes ? vector + kBlock / kLanes : end_vector;
                tile.origin = vector * kLanes;
                tiler.convolve(conv, tile, vector, end);
                for (Index i = 0; i < tile.lines; ++i) {
                    finish(conv.at((line + i) * s.out_width + done, tile.origin), sums[i] + (done - pixel) * kSumsPitch,
                           kSumsPitch, pixel + tiler.pixels - done, std::min(s.channels, end * kLanes) - tile.origin);
                }
            }
        }
        for (Index i = 0; totals.sums && i < tile.lines; ++i) {
            totals.add(conv.at((line + i) * s.out_width, 0), 0, s.out_width, s.channels);
        }
    }
}

}  // namespace

void pack_depthwise(const ConvShape& s, const float* weight, float* packed) {
    const Index taps = s.taps();
    for (Index vector = 0; vector < ceil_div(s.channels, kLanes); ++vector) {
        for (Index tap = 0; tap < taps; ++tap) {
            for (Index lane = 0, c = first_channel(vector, s.channels); lane < kLanes; ++lane, ++c) {
                *packed++ = c < s.channels ? weight[c * taps + tap] : 0.0f;
            }
        }
    }
}

void convolve_depthwise(const Conv& conv) {
    const ConvShape& s = conv.shape;
    const Index lines = s.out_images() * s.out_height, vectors = ceil_div(s.channels, kLanes);
    const Index work = lines * s.out_width * s.channels * s.kernel_width;
    if (conv.meter || lines >= 16 * conv.threads) {
        return share_items(conv, ceil_div(lines, kLines), work, [&] {
            return [&](Index begin, Index end, Totals totals) {
                convolve_lines(conv, begin * kLines, std::min(lines, end * kLines), 0, vectors, totals);
            };
        });
    }
    // Threads share a small image by its channels, as they do in the pointwise convolution that wrote it.
    if (lines < 5 * conv.threads && vectors >= 4 * conv.threads) {
        return parallel_for(vectors - 1, work, conv.threads, [&](Index begin, Index end) {
            convolve_lines(conv, 0, lines, begin, end == vectors - 1 ? vectors : end, {});
        });
    }
    parallel_for(lines, work, conv.threads,
                 [&](Index begin, Index end) { convolve_lines(conv, begin, end, 0, vectors, {}); });
}

}  // namespace normopt
