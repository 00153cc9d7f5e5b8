#include "windows.h"

namespace normopt {
namespace {

// How many of the windows along a line start before this column of the input.
Index windows_before(const ConvShape& s, Index column) {
    return std::min(s.out_width, ceil_div(std::max<Index>(0, column + s.pad_left), s.stride_width));
}

}  // namespace

Windows::Windows(const Conv& conv)
    : s_(conv.shape),
      x_(conv.x),
      pointwise_(s_.is_pointwise()),
      depth_(s_.channels / s_.groups),
      first_inside_(windows_before(s_, 0)),
      end_inside_(windows_before(s_, s_.width - (s_.kernel_width - 1) * s_.dilation_width)) {
    if (pointwise_) return;
    lines_.resize(s_.kernel_frames * s_.kernel_height);
    table_.resize(s_.taps() * kTileRows);
    zeros_.resize(s_.kernel_width * s_.channels);
}

void Windows::enter_line() {
    const ConvShape& s = s_;
    const float** line = lines_.data();
    for (Index frame = 0; frame < s.kernel_frames; ++frame) {
        const Index image = image_ < s.out_images() ? s.source_image(image_, frame) : -1;
        for (Index down = 0; down < s.kernel_height; ++down) {
            const Index row = s.source(row_ * s.stride_height - s.pad_top + down * s.dilation_height, s.height);
            *line++ = (image | row) < 0 ? nullptr : x_ + (image * s.height + row) * s.width * s.x_pitch;
        }
    }
}

// At most to the end of the line.
void Windows::advance(Index pixels) {
    if ((column_ += pixels) < s_.out_width) return;
    column_ = 0;
    if (++row_ == s_.out_height) row_ = 0, ++image_;
    enter_line();
}

Index Windows::aim_at_windows(Product& product, Index first, Index count, Index most) {
    const ConvShape& s = s_;
    if (first != next_) {
        column_ = first % s.out_width, row_ = first / s.out_width % s.out_height;
        image_ = first / s.out_width / s.out_height;
        enter_line();
    }
    const bool one_run = column_ >= first_inside_ && column_ + count <= end_inside_;
    const bool inside = one_run || (!first_inside_ && end_inside_ == s.out_width);
    // Where a row of the kernel lies in one piece, it is one tap.
    const bool whole_rows = inside && s.x_pitch == depth_ && s.dilation_width == 1;
    const Index across = whole_rows ? 1 : s.kernel_width, taps = Index(lines_.size()) * across;
    product.rows = table_.data(), product.taps = taps, product.depth = whole_rows ? depth_ * s.kernel_width : depth_;

    if (one_run) {
        const Index left = column_ * s.stride_width - s.pad_left, step = this->step();
        const float** entry = table_.data();
        for (const float* line : lines_) {
            for (Index right = 0; right < across; ++right, entry += kTileRows) {
                if (!(entry[0] = line)) continue;
                const float* start = line + (left + right * s.dilation_width) * s.x_pitch;
                for (Index r = 0; r < count; ++r) entry[r] = start + r * step;
            }
        }
        const Index tiles = most > 1 ? std::min(most, (end_inside_ - column_) / count) : 1;
        advance(tiles * count), next_ = first + tiles * count;
        return tiles;
    }

    const float* const zeros = zeros_.data();
    for (Index r = 0; r < count; ++r, advance(1)) {
        for (Index right = 0; right < across; ++right) {
            const Index column = s.source(column_ * s.stride_width - s.pad_left + right * s.dilation_width, s.width);
            const float** entry = &table_[right * kTileRows + r];
            for (const float* line : lines_) {
                *entry = line && column >= 0 ? line + column * s.x_pitch : zeros;
                entry += across * kTileRows;
            }
        }
    }
    for (const float** entry = table_.data(); entry < table_.data() + taps * kTileRows; entry += kTileRows) {
        if (std::all_of(entry, entry + count, [=](const float* row) { return row == zeros; })) entry[0] = nullptr;
    }
    next_ = first + count;
    return 1;
}

}  // namespace normopt
