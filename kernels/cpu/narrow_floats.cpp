// A narrow convolution through the float32 kernels, which hold its integers exactly up to 2^24. That is the fastest
// way for a depthwise one, and the only way without a dot product instruction.
#include <algorithm>

#include "buffer.h"
#include "conv.h"
#include "narrow_epilogue.h"
#include "parallel.h"

namespace normopt {
namespace {

// What a band of a depthwise convolution may read, so that it stays in a core's cache between the three passes.
constexpr Index kBandFloats = 24 << 10;

void widen(const Pixels& x, const Byte* from, Index count, float* to) {
    if (x.element == Element::bfloat16) return convert(reinterpret_cast<const BFloat16*>(from), to, count);
    if (x.element == Element::float16) return convert(reinterpret_cast<const Half*>(from), to, count);
    const ByteGrid grid(x);
    for_vectors(count, [&](Index i, auto lanes) { store(to + i, grid.load_steps(from + i, lanes), lanes); });
}

// The input as floats that are rounded: for int8, whole steps.
void load_pixels(const NarrowConv& conv, Index first, Index pixels, float* to) {
    const ConvShape& s = conv.shape;
    const Index size = element_bytes(conv.rounded.element);
    if (conv.x.element == conv.rounded.element && conv.x.pitch == s.channels) {
        return widen(conv.rounded, static_cast<Byte*>(conv.x.data) + first * s.channels * size, pixels * s.channels,
                     to);
    }
    const Index most = std::min(pixels, ceil_div(4096, s.channels));
    const Buffer staging(ceil_div(most * s.channels * size, sizeof(float)));
    Pixels staged = conv.rounded;
    staged.data = staging.data(), staged.pitch = s.channels;
    for (Index done = 0; done < pixels; done += most) {
        const Index count = std::min(most, pixels - done);
        round_pixels(conv.x, first + done, count, s.channels, s.in_pixels() / s.batch, staged);
        widen(staged, static_cast<Byte*>(staged.data), count * s.channels, to + done * s.channels);
    }
}

void finish_pixels(const NarrowConv& conv, const float* sums, Index first, Index count) {
    constexpr Index kRows = 16;
    const Index columns = conv.shape.out_channels;
    const NarrowEpilogue epilogue(conv);
    for (Index done = 0, pixels[kRows]; done < count; done += kRows) {
        for (Index i = 0; i < kRows; ++i) pixels[i] = conv.shape.place(first + done + i);
        Strip strip{sums + done * columns, pixels, columns, std::min(kRows, count - done), 0, columns, kRows, 0};
        epilogue.finish(strip, kRows);
    }
}

// `part` is the shape of a piece whose input and result start at those pixels.
void convolve_part(const NarrowConv& conv, const ConvShape& part, Index first_read, Index first_written, int threads) {
    const Index read = part.in_pixels(), written = part.out_pixels();
    const Index channels = part.channels, outputs = part.out_channels;
    const Buffer x(read * channels), sums(written * outputs);
    parallel_for(read, read * channels, threads, [&](Index begin, Index end) {
        load_pixels(conv, first_read + begin, end - begin, x.data() + begin * channels);
    });
    const float* weights = reinterpret_cast<const float*>(conv.pack.weights.get());
    const bool winograd = conv.rounded.element != Element::uint8;
    convolve({part, x.data(), weights, {nullptr, nullptr, sums.data(), 0, outputs}, threads}, winograd);
    parallel_for(written, written * outputs, threads, [&](Index begin, Index end) {
        finish_pixels(conv, sums.data() + begin * outputs, first_written + begin, end - begin);
    });
}

}  // namespace

void convolve_by_floats(const NarrowConv& conv) {
    ConvShape s = conv.shape;
    s.x_pitch = s.channels, s.y_column = 0;
    const Index reach = (s.kernel_height - 1) * s.dilation_height + 1;
    const bool every_row_reads = s.pad_top < reach && (s.out_height - 1) * s.stride_height - s.pad_top < s.height;
    const bool is_flat = s.frames * s.out_frames * s.kernel_frames == 1 && !s.pad_front && s.taps();
    if (s.groups != s.channels || !is_flat || !every_row_reads) return convolve_part(conv, s, 0, 0, conv.threads);

    // Tall enough that the rows which two bands share are the smaller part.
    const Index band = std::max(kBandFloats / (s.width * s.channels), 2 * reach) / s.stride_height + 1;
    const Index lines = s.batch * s.out_height;
    parallel_for(
        lines, lines * s.out_width * s.out_channels * s.kernel_width, conv.threads, [&](Index line, Index end) {
            for (ConvShape part = s; line < end; line += part.out_height) {
                const Index image = line / s.out_height, row = line % s.out_height;
                const Index top = row * s.stride_height - s.pad_top, first = std::max<Index>(top, 0);
                part.batch = 1;
                part.out_height = std::min({band, end - line, s.out_height - row});
                part.height = std::min(s.height, top + (part.out_height - 1) * s.stride_height + reach) - first;
                part.pad_top = first - top;
                convolve_part(conv, part, (image * s.height + first) * s.width, line * s.out_width, 1);
            }
        });
}

}  // namespace normopt
