// Bilinear samples on a grid are separable, so a bin is a weighted sum over some rows and some columns. A thread takes
// a few channels of an image, copies the pixels that are read to where those channels lie together, and pools each box.
#include <algorithm>
#include <cmath>

#include "boxes.h"
#include "buffer.h"
#include "gather.h"
#include "narrow_kernels.h"
#include "parallel.h"

namespace normopt {
namespace {

constexpr int kVectors = 4;
constexpr Index kChannels = kVectors * kLanes, kRun = 16;  // pixels are copied in runs
constexpr float kMostSamples = 1 << 20;

// Keeps a product from fusing with a sum: the last bit of a position decides whether its sample is in the image.
float rounded(float x) {
    const volatile float stored = x;
    return stored;
}

struct Tap {
    Index at;
    float weight;
};

// A bin's taps along one axis.
struct Bin {
    std::size_t begin, end;
    bool leaves_image;
};

// The bins of every box along one axis.
struct Axis {
    void add_bins(float start, float extent, Index samples) {
        const float step = extent / float(count);
        for (Index n = 0; n < count; ++n) {
            Bin bin{taps.size(), 0, false};
            for (Index i = 0; i < samples; ++i) {
                const float position = start + rounded(float(n) * step) + (float(i) + 0.5f) * step / float(samples);
                if (!(position >= -1 && position <= float(size))) {
                    bin.leaves_image = true;
                    continue;
                }
                const Index low = std::min(Index(std::max(position, 0.0f)), size - 1);
                const float above = low == size - 1 ? 0 : std::max(position, 0.0f) - float(low);
                add_tap(bin, low, (1 - above) / float(samples));
                add_tap(bin, std::min(low + 1, size - 1), above / float(samples));
            }
            bin.end = taps.size();
            bins.push_back(bin);
        }
    }

    // A weight of 0 stays apart, since it makes a NaN of an infinite pixel.
    void add_tap(const Bin& bin, Index at, float weight) {
        for (std::size_t i = taps.size(); i > bin.begin && i + 4 > taps.size(); --i) {
            if (Tap& tap = taps[i - 1]; tap.at == at && (tap.weight == 0) == (weight == 0)) {
                tap.weight += weight;
                return;
            }
        }
        taps.push_back({at, weight});
    }

    const Bin* bins_of(Index box) const { return bins.data() + box * count; }

    Index size, count;  // of the image's pixels, and of a box's bins
    std::vector<Tap> taps = {};
    std::vector<Bin> bins = {};
};

// `pixels` is [H, W, kChannels], and y is [bins, kChannels].
void pool(const float* pixels, const Axis& down, const Axis& across, Index box, float* y) {
    for (const Bin* rows = down.bins_of(box); rows != down.bins_of(box + 1); ++rows) {
        for (const Bin* columns = across.bins_of(box); columns != across.bins_of(box + 1); ++columns, y += kChannels) {
            Floats sums[kVectors] = {};
            const auto add = [&](const float* pixel, float weight) NORMOPT_INLINE_LAMBDA {
                NORMOPT_UNROLL for (int v = 0; v < kVectors; ++v) sums[v] += load(pixel + v * kLanes, Full{}) * weight;
            };
            if (rows->leaves_image || columns->leaves_image) add(pixels, 0);  // as torchvision does, so a NaN shows
            for (std::size_t i = rows->begin; i < rows->end; ++i) {
                const float* line = pixels + down.taps[i].at * across.size * kChannels;
                for (std::size_t j = columns->begin; j < columns->end; ++j) {
                    add(line + across.taps[j].at * kChannels, down.taps[i].weight * across.taps[j].weight);
                }
            }
            NORMOPT_UNROLL for (int v = 0; v < kVectors; ++v) store(y + v * kLanes, sums[v], Full{});
        }
    }
}

}  // namespace

void roi_align(const float* x, const std::vector<Index>& shape, const std::vector<Index>& strides, const float* boxes,
               Index count, float* y, Index out_height, Index out_width, float scale, Index samples, bool aligned,
               int threads) {
    const Index batch = shape[0], channels = shape[1], height = shape[2], width = shape[3];
    const Index runs = ceil_div(width, kRun), bins = out_height * out_width;
    Axis down{height, out_height}, across{width, out_width};
    std::vector<std::vector<Index>> boxes_on(batch);
    std::vector<bool> is_read(batch * height * runs);
    for (Index n = 0; n < count; ++n) {
        const float* box = boxes + 5 * n;
        if (!(box[0] > -1 && double(box[0]) < double(batch))) throw Declined{"a box names an image that is not there"};
        float start[2], extent[2], grid[2];
        for (int i = 0; i < 2; ++i) {
            const float shift = aligned ? 0.5f : 0, out = float(i ? out_height : out_width);
            start[i] = rounded(box[1 + i] * scale) - shift, extent[i] = rounded(box[3 + i] * scale) - shift - start[i];
            if (!std::isfinite(extent[i])) throw Declined{"a box is not finite"};
            if (!aligned) extent[i] = std::max(extent[i], 1.0f);
            grid[i] = samples > 0 ? float(samples) : std::ceil(extent[i] / out);
            if (grid[i] < 0) throw Declined{"a box ends before it starts"};
            if (grid[i] * out > kMostSamples) throw Declined{"a box has too many samples"};
        }
        const bool is_empty = grid[0] == 0 || grid[1] == 0;
        const std::size_t first_row = down.taps.size(), first_column = across.taps.size();
        across.add_bins(start[0], extent[0], is_empty ? 0 : Index(grid[0]));
        down.add_bins(start[1], extent[1], is_empty ? 0 : Index(grid[1]));

        const Index image = Index(box[0]);
        Index left = width, right = 0;
        for (std::size_t j = first_column; j < across.taps.size(); ++j) {
            left = std::min(left, across.taps[j].at), right = std::max(right, across.taps[j].at);
        }
        for (std::size_t i = first_row; i < down.taps.size(); ++i) {
            const Index line = (image * height + down.taps[i].at) * runs;
            for (Index run = left / kRun; run <= right / kRun; ++run) is_read[line + run] = true;
        }
        is_read[image * height * runs] = true;
        boxes_on[image].push_back(n);
    }

    const Index blocks = ceil_div(channels, kChannels);
    parallel_for(batch * blocks, 8 * count * channels * bins, threads, [&](Index begin, Index end) {
        const Buffer pixels(height * width * kChannels), pooled(bins * kChannels);
        for (Index task = begin; task < end; ++task) {
            const Index image = task / blocks, first = task % blocks * kChannels;
            const Index own = std::min(kChannels, channels - first);
            for (Index run = 0; run < height * runs; ++run) {
                if (!is_read[image * height * runs + run]) continue;
                const Index row = run / runs, column = run % runs * kRun, length = std::min(kRun, width - column);
                float* to = pixels.data() + (row * width + column) * kChannels;
                if (own < kChannels) std::fill_n(to, length * kChannels, 0.0f);  // stale lanes could be slow denormals
                gather(x + image * strides[0] + first * strides[1] + row * strides[2] + column * strides[3], strides[3],
                       strides[1], to, kChannels, length, own);
            }
            for (const Index box : boxes_on[image]) {
                pool(pixels.data(), down, across, box, pooled.data());
                gather(pooled.data(), 1, kChannels, y + (box * channels + first) * bins, bins, own, bins);
            }
        }
    });
}

}  // namespace normopt
