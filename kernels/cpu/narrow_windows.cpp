#include "narrow_windows.h"

#include <algorithm>

#include "narrow_pixels.h"

namespace normopt {
namespace {

constexpr Index kStagedBytes = 8 << 10;

// Copies `blocks` cache lines from each of `count` pixels, each to its plane.
void scatter(const Byte* from, Index pitch, Index count, Index blocks, Byte* to, Index plane_bytes) {
    with_count<1>(blocks, [=](auto blocks) NORMOPT_INLINE_LAMBDA {
        for (Index i = 0; i < count; ++i) {
            for (Index block = 0; block < blocks; ++block) {
                NORMOPT_UNROLL for (Index at = 0; at < kLine; at += sizeof(Ints)) {
                    const Ints bytes = read<Ints>(from + i * pitch + block * kLine + at, Full{});
                    write(to + block * plane_bytes + i * kLine + at, bytes, Full{});
                }
            }
        }
    });
}

// The same for a last line, of which only `size` bytes are the window's. A NaN in the rest would spoil its sums.
void scatter_part(const Byte* from, Index pitch, Index count, Index size, Byte* to) {
    Byte mask[kLine] = {};
    std::memset(mask, 255, size);
    for (Index at = 0; at < kLine; at += sizeof(Ints)) {
        const Ints kept = read<Ints>(mask + at, Full{});
        for (Index i = 0; i < count; ++i)
            write(to + i * kLine + at, read<Ints>(from + i * pitch + at, Full{}) & kept, Full{});
    }
}

// Turns each uint8 q of some cache lines into the int8 q - 128.
void make_signed(Byte* bytes, Index lines) {
    for (; lines > 0; --lines, bytes += kLine) {
        NORMOPT_UNROLL for (Index at = 0; at < kLine; at += sizeof(Bits)) {
            write(bytes + at, read<Bits>(bytes + at, Full{}) ^ 0x80808080u, Full{});
        }
    }
}

}  // namespace

NarrowWindows::NarrowWindows(const NarrowConv& conv) : conv_(conv), s_(conv.shape), order_(s_, conv.rounded.element) {
    ConvShape& s = s_;
    if (s.is_pointwise() && !s.y_column) {  // one long row
        s.out_width = s.width = s.in_pixels();
        s.batch = s.frames = s.out_frames = s.height = s.out_height = 1;
    }
    const Index across = (s.kernel_width - 1) * s.dilation_width;
    const Index down = (s.kernel_height - 1) * s.dilation_height / s.stride_height;
    // One row's padding on the right can be the next one's on the left.
    const Index pad_right = s.out_width + across - s.width - s.pad_left;
    const Index spare = across - std::clamp<Index>(std::min(s.pad_left, pad_right), 0, across);
    const bool whole_lines = order_.pixel % kLine == 0;
    shares_columns_ = conv.pack.kernel.uses_amx() && whole_lines && s.stride_width == 1 && spare * 6 <= s.out_width;
    staged_ = !whole_lines || conv.x.element != conv.rounded.element;
    taps_ = shares_columns_ ? 1 : s.kernel_width;
    blocks_ = (shares_columns_ ? order_.tap : order_.line) / kLine;
    width_ = s.out_width + (shares_columns_ ? spare : 0);
    height_ = s.out_height + down;
    reach_ = down * width_ + (shares_columns_ ? across : 0);
    longest_run_ = staged_ ? std::max(4 * taps_ - 3, kStagedBytes / (s.stride_width * order_.tap)) : width_;
    for (Index row = 0; row < s.kernel_height; ++row) {
        const Index phase = row * s.dilation_height % s.stride_height;
        if (row && !phase) break;
        phases_.push_back(phase);
    }
}

Index NarrowWindows::position_of(Index pixel) const {
    const Index line = pixel / s_.out_width;
    return (line / s_.out_height * height_ + line % s_.out_height) * width_ + pixel % s_.out_width;
}

void NarrowWindows::list_pixels(Index first, Index count, Index* pixels) const {
    for (Index line = first / width_, column = first % width_; count > 0; ++line, column = 0) {
        const Index row = line % height_, start = s_.place((line / height_ * s_.out_height + row) * s_.out_width);
        const Index results = row < s_.out_height ? s_.out_width : 0, end = std::min(width_, column + count);
        const Index step = std::max<Index>(1, s_.y_column);
        count -= end - column;
        for (; column < end; ++column) *pixels++ = column < results ? start + column * step : -1;
    }
}

Index NarrowWindows::staging_bytes() const {
    const Index pixels = (std::min(longest_run_, width_) - 1) * s_.stride_width + (taps_ - 1) * s_.dilation_width + 1;
    return staged_ ? round_up(pixels * order_.tap + kLine, kLine) : 0;
}

void NarrowWindows::settle(Byte* memory, Index length) {
    memory_ = memory;
    plane_bytes_ = length * kLine;
    staging_ = memory + planes() * plane_bytes_;
    if (order_.tap != order_.pixel) std::memset(staging_, 0, staging_bytes());
}

void NarrowWindows::locate(const std::int32_t* places, Index count, Index* offsets) const {
    std::vector<Index> starts;
    starts.reserve(s_.kernel_frames * s_.kernel_height * order_.line / kLine);
    for (Index line = 0; line < s_.kernel_frames * s_.kernel_height; ++line) {
        const Index row = line % s_.kernel_height, below = row * s_.dilation_height / s_.stride_height * width_;
        const Index phase = line / s_.kernel_height * phases_.size() + row % phases_.size();
        for (Index tap = 0; tap < s_.kernel_width / taps_; ++tap) {
            for (Index plane = phase * blocks_; plane < (phase + 1) * blocks_; ++plane) {
                starts.push_back(plane * plane_bytes_ + (below + tap * s_.dilation_width) * kLine);
            }
        }
    }
    for (Index i = 0; i < count; ++i) offsets[i] = starts[std::size_t(places[i]) / kLine] + (places[i] & (kLine - 1));
}

void NarrowWindows::copy(Index first, Index count) const {
    Index image = first / width_ / height_, line = first / width_ % height_, column = first % width_;
    for (Index done = 0, run; done < count + reach_; done += run) {
        run = std::min({longest_run_, width_ - column, count + reach_ - done});
        Byte* to = memory_ + done * kLine;
        for (Index frame = 0; frame < s_.kernel_frames; ++frame) {
            const Index source = image < s_.out_images() ? s_.source_image(image, frame) : -1;
            for (const Index phase : phases_) {
                copy_run(to, source, line * s_.stride_height + phase - s_.pad_top, column, run);
                to += blocks_ * plane_bytes_;
            }
        }
        if ((column += run) < width_) continue;
        column = 0;
        if (++line == height_) line = 0, ++image;
    }
    if (!conv_.pack.kernel.signed_inputs) return;
    for (Index plane = 0; plane < planes(); ++plane) make_signed(memory_ + plane * plane_bytes_, count + reach_);
}

void NarrowWindows::pad(Byte* to, Index count, Index blocks) const {
    const Ints zeros = Ints(Bits{} + conv_.rounded.zero_point * 0x01010101u);
    for (; count > 0 && blocks > 0; --blocks, to += plane_bytes_) {
        for (Index at = 0; at < count * kLine; at += sizeof zeros) write(to + at, zeros, Full{});
    }
}

void NarrowWindows::copy_run(Byte* to, Index image, Index row, Index column, Index count) const {
    const ConvShape& s = s_;
    if (image < 0 || row < 0 || row >= s.height) return pad(to, count, blocks_);
    const Index left = column * s.stride_width - s.pad_left, start = (image * s.height + row) * s.width;
    const Index size = element_bytes(conv_.rounded.element), each = order_.tap / kLine;
    if (!staged_) {
        const Index pitch = conv_.x.pitch * size;
        for (Index tap = 0; tap < taps_; ++tap, to += each * plane_bytes_) {
            const Index at = left + tap * s.dilation_width;
            Index begin = 0, end = count;
            while (begin < end && at + begin * s.stride_width < 0) ++begin;
            while (begin < end && at + (end - 1) * s.stride_width >= s.width) --end;
            pad(to, begin, each);
            pad(to + end * kLine, count - end, each);
            if (begin == end) continue;
            const Byte* from = static_cast<Byte*>(conv_.x.data) + (start + at + begin * s.stride_width) * pitch;
            scatter(from, s.stride_width * pitch, end - begin, each, to + begin * kLine, plane_bytes_);
        }
        return;
    }

    const Index span = (count - 1) * s.stride_width + (taps_ - 1) * s.dilation_width + 1;
    const Index begin = std::clamp<Index>(-left, 0, span), end = std::clamp(s.width - left, begin, span);
    if (begin) std::memset(staging_, conv_.rounded.zero_point, begin * order_.tap);
    if (end < span) std::memset(staging_ + end * order_.tap, conv_.rounded.zero_point, (span - end) * order_.tap);
    Pixels staged = conv_.rounded;
    staged.data = staging_ + begin * order_.tap;
    staged.pitch = order_.tap / size;
    if (begin < end) {
        round_pixels(conv_.x, start + left + begin, end - begin, s.channels,
                     conv_.shape.in_pixels() / conv_.shape.batch, staged);
    }
    const Index pitch = s.stride_width * order_.tap;
    if (order_.dense) {
        const Index whole = taps_ * order_.tap / kLine, rest = taps_ * order_.tap % kLine;
        if (whole) scatter(staging_, pitch, count, whole, to, plane_bytes_);
        if (rest) scatter_part(staging_ + whole * kLine, pitch, count, rest, to + whole * plane_bytes_);
        return;
    }
    for (Index tap = 0; tap < taps_; ++tap, to += each * plane_bytes_) {
        scatter(staging_ + tap * s.dilation_width * order_.tap, pitch, count, each, to, plane_bytes_);
    }
}

std::uintptr_t NarrowWindows::input_after(Index position) const {
    const Index line = (position + reach_) / width_, column = (position + reach_) % width_;
    const Index row = line / height_ * s_.height + line % height_ * s_.stride_height - s_.pad_top;
    const Index pixel = row * s_.width + column * s_.stride_width;
    return std::uintptr_t(conv_.x.data) + pixel * conv_.x.pitch * element_bytes(conv_.x.element);
}

}  // namespace normopt
