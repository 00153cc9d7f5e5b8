#include "phases.h"

#include <numeric>

#include "simd.h"

namespace normopt {
namespace {

using Field = Index ConvShape::*;

struct Fields {
    Field outputs, taps, stride, dilation, pad, spacing;
};

constexpr Fields kAxes[] = {
    {&ConvShape::out_frames, &ConvShape::kernel_frames, &ConvShape::stride_frames, &ConvShape::dilation_frames,
     &ConvShape::pad_front, &ConvShape::y_frame},
    {&ConvShape::out_height, &ConvShape::kernel_height, &ConvShape::stride_height, &ConvShape::dilation_height,
     &ConvShape::pad_top, &ConvShape::y_line},
    {&ConvShape::out_width, &ConvShape::kernel_width, &ConvShape::stride_width, &ConvShape::dilation_width,
     &ConvShape::pad_left, &ConvShape::y_column},
};

}  // namespace

// Input i reaches result `i * stride + tap * dilation - pad`.
Phase::Phase(const ConvShape& s, Index number) {
    for (int i = 2; i >= 0; --i) {
        const Index stride = s.*kAxes[i].stride, dilation = s.*kAxes[i].dilation,
                    step = stride / std::gcd(stride, dilation);
        const Index residue = number % stride, taps = s.*kAxes[i].taps;
        Index last = taps - 1;
        while (last >= 0 && last * dilation % stride != residue) last = taps - last < step ? last - 1 : -1;
        axes_[i] = {residue, last < 0 ? 0 : last / step + 1, last, step};
        number /= stride;
    }
}

ConvShape Phase::kernel(ConvShape s) const {
    for (int i = 0; i < 3; ++i) {
        const Fields& f = kAxes[i];
        s.*f.taps = axes_[i].taps;
        s.*f.dilation = axes_[i].taps > 1 ? s.*f.dilation * axes_[i].step / s.*f.stride : 1;
        s.*f.stride = 1;
    }
    return s;
}

std::vector<Index> Phase::taps(const ConvShape& s) const {
    const auto& [frames, rows, columns] = axes_;
    std::vector<Index> own;
    for (Index frame = frames.last; frame >= 0; frame -= frames.step) {
        for (Index row = rows.last; row >= 0; row -= rows.step) {
            for (Index column = columns.last; column >= 0; column -= columns.step) {
                own.push_back((frame * s.kernel_height + row) * s.kernel_width + column);
            }
        }
    }
    return own;
}

std::vector<std::uint8_t> Phase::weight(const ConvShape& s, const void* whole, Index tap_bytes) const {
    const std::vector<Index> own_taps = taps(s);
    std::vector<std::uint8_t> own;
    own.reserve(s.out_channels * own_taps.size() * tap_bytes);
    for (Index output = 0; output < s.out_channels; ++output) {
        for (const Index tap : own_taps) {
            const auto* from = static_cast<const std::uint8_t*>(whole) + (output * s.taps() + tap) * tap_bytes;
            own.insert(own.end(), from, from + tap_bytes);
        }
    }
    return own;
}

ConvShape Phase::bound(const ConvShape& whole, Index& origin) const {
    ConvShape s = kernel(whole);
    Index spacing = 1;
    origin = 0;
    for (int i = 2; i >= 0; --i) {
        const Fields& f = kAxes[i];
        const Index stride = whole.*f.stride, pad = whole.*f.pad,
                    first = (axes_[i].residue + stride - pad % stride) % stride;
        s.*f.outputs = ceil_div(whole.*f.outputs - first, stride);
        s.*f.pad = axes_[i].taps ? (axes_[i].last * whole.*f.dilation - first - pad) / stride : 0;
        s.*f.spacing = spacing * stride;
        origin += first * spacing, spacing *= whole.*f.outputs;
    }
    s.y_sample = spacing;
    if (count(whole) == 1) s.y_column = 0;
    return s;
}

}  // namespace normopt
