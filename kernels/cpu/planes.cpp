// Convolution with few input or output channels, which would leave most of a vector of channels empty.
//
// Here a vector holds neighbouring pixels. A block of the input is copied, with its padding, into a plane for each
// channel and each phase of the strides. A tap then reads its plane at one offset from the result's own position, even
// across the ends of lines, where some positions are no result.
#include <array>
#include <cmath>
#include <numeric>

#include "buffer.h"
#include "meter.h"
#include "product.h"
#include "transpose.h"

namespace normopt {
namespace {

constexpr double kBlockFloats = 48 << 10;
constexpr Index kLeastPositions = 512, kEnoughBlocks = 16;

struct Axis {
    Axis(Index size, Index outputs, Index taps, Index stride, Index dilation, Index pad)
        : size(size), outputs(outputs), taps(taps), stride(stride), dilation(dilation), pad(pad), block(outputs) {
        phases = std::min(taps, stride / std::gcd(stride, dilation)), reach = shift(taps - 1);
    }

    // Tap t reads the plane of phase t % phases, so many positions on.
    Index shift(Index tap) const { return tap * dilation / stride; }
    Index input(Index position, Index phase) const { return position * stride + phase * dilation % stride - pad; }
    Index blocks() const { return ceil_div(outputs, block); }

    Index size, outputs, taps, stride, dilation, pad, block, phases, reach;
};

// The frames, the rows and the columns.
struct Blocks : std::array<Axis, 3> {
    explicit Blocks(const ConvShape& s)
        : array{Axis(s.frames, s.out_frames, s.kernel_frames, s.stride_frames, s.dilation_frames, s.pad_front),
                Axis(s.height, s.out_height, s.kernel_height, s.stride_height, s.dilation_height, s.pad_top),
                Axis(s.width, s.out_width, s.kernel_width, s.stride_width, s.dilation_width, s.pad_left)},
          planes(s.channels * at(0).phases * at(1).phases * at(2).phases) {
        // The axis is halved whose margin then costs least. Short lines cost arithmetic too.
        const auto length = [&](int i) { return at(i).block / (i == 2 ? 4.0 * at(i).reach + 32 : at(i).reach + 0.5); };
        while (planes * positions() > kBlockFloats ||
               (s.batch * count() < kEnoughBlocks && positions() > 2 * kLeastPositions)) {
            int longest = -1;
            for (int i = 0; i < 3; ++i) {
                if (at(i).block > 1 && (longest < 0 || length(i) > length(longest))) longest = i;
            }
            if (longest < 0 || results() <= kPanelColumns) break;
            at(longest).block = ceil_div(at(longest).block, 2);
        }
    }

    double results() const { return double(at(0).block) * at(1).block * at(2).block; }
    double positions() const {
        return double(at(0).block + at(0).reach) * (at(1).block + at(1).reach) * (at(2).block + at(2).reach);
    }
    Index count() const { return at(0).blocks() * at(1).blocks() * at(2).blocks(); }

    Index planes;
};

// `outputs` channels at `vectors` vectors of positions. The sums of a channel are a row of kPanelColumns.
template <int outputs, int vectors>
void multiply_planes(const float* x, const Index* places, Index depth, const float* weights, Index width, float* to) {
    Floats sums[outputs][vectors] = {};
    for (Index k = 0; k < depth; ++k, weights += width) {
        Floats values[vectors];
        NORMOPT_UNROLL for (int v = 0; v < vectors; ++v) values[v] = settled(load(x + places[k] + v * kLanes));
        NORMOPT_UNROLL for (int n = 0; n < outputs; ++n) {
            const Factor weight = as_factor(weights[n]);
            NORMOPT_UNROLL for (int v = 0; v < vectors; ++v) sums[n][v] = multiply_add(sums[n][v], weight, values[v]);
        }
    }
    NORMOPT_UNROLL for (int n = 0; n < outputs; ++n) {
        NORMOPT_UNROLL for (int v = 0; v < vectors; ++v) store(to + n * kPanelColumns + v * kLanes, sums[n][v]);
    }
}

template <int... i>
auto multiplier(Index outputs, Index vectors, std::integer_sequence<int, i...>) {
    static constexpr decltype(&multiply_planes<1, 1>) kAll[] = {
        multiply_planes<i / kPanelVectors + 1, i % kPanelVectors + 1>...};
    return kAll[(outputs - 1) * kPanelVectors + vectors - 1];
}

// The first `channels` of so many pixels, each to its plane. It writes whole vectors.
template <Index most>
NORMOPT_INLINE void spread_channels(const float* from, Index step, Index pixels, Index channels, float* to,
                                    Index plane) {
    for (Index i = 0; i < pixels; i += kLanes) {
        Floats square[kLanes];
        const float* pixel = from + i * step;
        NORMOPT_UNROLL for (int p = 0; p < kLanes; ++p) {
            square[p] = channels == kLanes ? load(pixel) : load(pixel, Partial{int(channels)});
            if (i + p + 1 < pixels) pixel += step;
        }
        transpose_square(square);
        NORMOPT_UNROLL for (int c = 0; c < most; ++c) {
            if (c < channels) store(to + c * plane + i, square[c]);
        }
    }
}

class Worker {
public:
    Worker(const Conv& conv, const Blocks& blocks)
        : conv_(conv),
          s_(conv.shape),
          axes_(blocks),
          line_(axes_[2].block + axes_[2].reach),
          frame_(line_ * (axes_[1].block + axes_[1].reach)),
          // With room for the vector that writes or reads past the end. Odd, to spread the planes over the cache.
          plane_(((ceil_div(frame_ * (axes_[0].block + axes_[0].reach), kLanes) + 1) | 1) * kLanes),
          planes_(axes_.planes * plane_) {
        std::fill_n(planes_.data(), axes_.planes * plane_, 0.0f);
        places_.reserve(Panel::depth(s_));
        const auto& [frames, rows, columns] = static_cast<const std::array<Axis, 3>&>(axes_);
        for (Index f = 0; f < frames.taps; ++f) {
            for (Index down = 0; down < rows.taps; ++down) {
                for (Index right = 0; right < columns.taps; ++right) {
                    const Index start = plane_of(f % frames.phases, down % rows.phases, right % columns.phases) +
                                        frames.shift(f) * frame_ + rows.shift(down) * line_ + columns.shift(right);
                    for (Index c = 0; c < s_.channels; ++c) places_.push_back(start + c * plane_);
                }
            }
        }
    }

    void operator()(Index begin, Index end, Totals totals) {
        for (Index item = begin; item < end; ++item) {
            Index sample = item;
            for (int i = 2; i >= 0; sample /= axes_[i--].blocks()) {
                first_[i] = sample % axes_[i].blocks() * axes_[i].block;
                count_[i] = std::min(axes_[i].block, axes_[i].outputs - first_[i]);
            }
            copy_block(sample);
            const Index positions = (count_[1] - 1) * line_ + count_[2];
            for (Index f = 0; f < count_[0]; ++f) {
                const Index line = (sample * s_.out_frames + first_[0] + f) * s_.out_height + first_[1];
                for (Index i = 0; i < Panel::count(s_); ++i) {
                    const Panel panel(s_, i);
                    for (Index at = 0; at < positions; at += kPanelColumns) {
                        convolve(panel, f * frame_, at, std::min<Index>(kPanelColumns, positions - at), line, totals);
                    }
                }
            }
        }
    }

private:
    Index plane_of(Index f, Index down, Index right) const {
        return ((f * axes_[1].phases + down) * axes_[2].phases + right) * s_.channels * plane_;
    }

    void copy_block(Index sample) {
        const auto& [frames, rows, columns] = static_cast<const std::array<Axis, 3>&>(axes_);
        for (Index f = 0; f < count_[0] + frames.reach; ++f) {
            for (Index front = 0; front < frames.phases; ++front) {
                const Index frame = s_.source(frames.input(first_[0] + f, front), s_.frames);
                for (Index r = 0; r < count_[1] + rows.reach; ++r) {
                    for (Index down = 0; down < rows.phases; ++down) {
                        const Index row = s_.source(rows.input(first_[1] + r, down), s_.height);
                        const Index pixel = (frame * s_.height + row) * s_.width;
                        for (Index right = 0; right < columns.phases; ++right) {
                            copy_line(sample, (frame | row) < 0 ? -1 : pixel, columns.input(first_[2], right),
                                      planes_.data() + plane_of(front, down, right) + f * frame_ + r * line_);
                        }
                    }
                }
            }
        }
    }

    // From the line of the sample that starts at this pixel, or zeros for -1. It may write past the line's end.
    void copy_line(Index sample, Index pixel, Index left, float* to) const {
        const Index count = count_[2] + axes_[2].reach, stride = s_.stride_width, channels = s_.channels,
                    plane = plane_;
        if (pixel < 0) {
            for (Index c = 0; c < channels; ++c) {
                for (Index i = 0; i < count; i += kLanes) store(to + c * plane + i, Floats{});
            }
            return;
        }
        const Index pixels = s_.frames * s_.height * s_.width;
        const Index pitch = conv_.planar ? 1 : s_.x_pitch, channel = conv_.planar ? pixels : 1;
        const float* const line = conv_.x + sample * pixels * (conv_.planar ? channels : pitch) + pixel * pitch;
        const auto before = [&](Index column) {
            return std::min(count, ceil_div(std::max<Index>(0, column - left), stride));
        };
        const Index begin = before(0), end = before(s_.width);
        if (begin < end) {
            const float* const from = line + (left + begin * stride) * pitch;
            if (conv_.planar || channels == 1) {
                with_count<1, 2, 4>(stride * pitch, [&](auto step) NORMOPT_INLINE_LAMBDA {
                    for (Index c = 0; c < channels; ++c) {
                        const float* __restrict in = from + c * channel;
                        float* __restrict out = to + c * plane + begin;
                        for (Index i = 0; i < end - begin; ++i) out[i] = in[i * step];
                    }
                });
            } else {
                for (Index c = 0; c < channels; c += kLanes) {
                    const Index some = std::min<Index>(kLanes, channels - c);
                    (some <= 4 ? spread<4> : spread<kLanes>)(from + c, stride * pitch, end - begin, some,
                                                             to + c * plane + begin, plane);
                }
            }
        }
        for (Index i = begin ? 0 : end; i < count; i = i + 1 == begin ? end : i + 1) {
            const Index column = s_.source(left + i * stride, s_.width);
            for (Index c = 0; c < channels; ++c)
                to[c * plane + i] = column < 0 ? 0 : line[column * pitch + c * channel];
        }
    }

    template <Index most>
    static void spread(const float* from, Index step, Index pixels, Index channels, float* to, Index plane) {
        channels == kLanes ? spread_channels<most>(from, step, pixels, kLanes, to, plane)
                           : spread_channels<most>(from, step, pixels, channels, to, plane);
    }

    // `count` positions from `at` on, in the frame that starts at `origin`, whose first line of results is `line`.
    void convolve(const Panel& panel, Index origin, Index at, Index count, Index line, Totals totals) {
        constexpr std::make_integer_sequence<int, kTileRows * kPanelVectors> kAll;
        const Index vectors = ceil_div(count, kLanes);
        const Index first = (line + at / line_) * s_.out_width + first_[2] + std::min(at % line_, count_[2] - 1);
        conv_.at(first, panel.column).claim(count, panel.columns);
        const Tiling tiles(panel.columns);
        for (Index tile = 0; tile < tiles.count; ++tile) {
            const Index n = tiles.first(tile);
            multiplier(tiles.first(tile + 1) - n, vectors, kAll)(planes_.data() + origin + at, places_.data(),
                                                                 places_.size(), conv_.weights + panel.offset + n,
                                                                 panel.width, by_channel_[n]);
        }
        for (Index n = 0; n < panel.width; n += kLanes) {
            for (Index i = 0; i < count; i += kLanes) {
                Floats square[kLanes];
                NORMOPT_UNROLL for (int c = 0; c < kLanes; ++c) square[c] = load(by_channel_[n + c] + i);
                transpose_square(square);
                NORMOPT_UNROLL for (int p = 0; p < kLanes; ++p) store(by_pixel_ + (i + p) * panel.width + n, square[p]);
            }
        }
        for (Index row = at / line_, column = at % line_, done = 0; done < count; ++row, column = 0) {
            if (const Index run = std::min(count_[2] - column, count - done); run > 0) {
                const Epilogue out = conv_.at((line + row) * s_.out_width + first_[2] + column, panel.column);
                finish(out, by_pixel_ + done * panel.width, panel.width, run, panel.columns);
                totals.add(out, panel.column, run, panel.columns);
            }
            done += line_ - column;
        }
    }

    const Conv& conv_;
    const ConvShape s_;
    const Blocks axes_;
    const Index line_, frame_, plane_;  // positions from one to the next
    const Buffer planes_;
    std::vector<Index> places_;
    Index first_[3], count_[3];  // of the block's results
    alignas(64) float by_channel_[kPanelColumns][kPanelColumns] = {}, by_pixel_[kPanelColumns * kPanelColumns];
};

}  // namespace

double planes_cost(const ConvShape& s, bool planar) {
    if (s.groups > 1 || (s.channels >= 8 && s.out_channels >= kLanes)) return INFINITY;
    const Blocks blocks(s);
    if (blocks.planes * blocks.positions() > 16 * kBlockFloats) return INFINITY;
    const Index line = blocks[2].block + blocks[2].reach, columns = round_up(s.out_channels, kLanes);
    const double positions = blocks[0].block * round_up((blocks[1].block - 1) * line + blocks[2].block, kLanes);
    const double lines = blocks.planes / s.channels * blocks.positions() / line;
    const double copying = planar || s.channels == 1 ? 4.0 * s.channels : 4.0 * round_up(s.channels, kLanes);
    // With fewer than three outputs, the loads take longer than the arithmetic.
    const double each = positions * (Panel::depth(s) * std::max<double>(s.out_channels, 3) + 10 * columns) +
                        lines * (round_up(line, kLanes) * copying + 100 * kLanes);
    return each * s.batch * blocks.count();
}

void convolve_by_planes(const Conv& conv) {
    const ConvShape& s = conv.shape;
    const Blocks blocks(s);
    share_items(conv, s.batch * blocks.count(), s.out_pixels() * (Panel::depth(s) * s.out_channels / kLanes + 4),
                [&] { return Worker(conv, blocks); });
}

}  // namespace normopt
