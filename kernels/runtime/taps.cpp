#include "taps.h"

#include <algorithm>
#include <cmath>

namespace normopt::runtime {
namespace {

// Beyond this, a float32 cannot tell one pixel from the next.
constexpr Index kLongestAxis = 1 << 24;

// The pixel at or before a position, which a wild scale may put anywhere.
Index pixel_at(float position, Index inputs) {
    return position < inputs ? Index(std::floor(std::max(position, -1.0f))) : inputs - 1;
}

// Keys' cubic with a = -0.75, within 1 of the centre and beyond. Fused by hand, so that every build agrees.
float cubic_near(float x) { return std::fma(std::fma(1.25f, x, -2.25f) * x, x, 1.0f); }
float cubic_far(float x) { return std::fma(std::fma(std::fma(-0.75f, x, 3.75f), x, -6.0f), x, 3.0f); }

template <class Source>
TapTable copied(Index inputs, Index outputs, Source source) {
    TapTable table{std::vector<Index>(2 * outputs, 1), {1.0f}, {}, 0};
    for (Index i = 0; i < outputs; ++i) {
        const Index from = table.spans[2 * i] = source(i);
        require(0 <= from && from < inputs, "the padding is wider than the image");
    }
    return table;
}

}  // namespace

AxisMap::AxisMap(Fields& fields, const char* name) {
    constexpr const char* kModes[] = {"nearest",          "nearest_exact",   "linear",  "cubic",
                                      "linear_antialias", "cubic_antialias", "average", "adaptive_average",
                                      "reflect",          "replicate"};
    within(name, [&] {
        Fields own = fields.nested(name);
        mode_ = Mode(own["mode"].choice(kModes));
        if (mode_ <= cubic_antialias) {
            if (!own["scale"].is_null()) scale_ = own.number("scale");
            align_corners_ = !own["align_corners"].is_null() && own.flag("align_corners") && mode_ >= linear;
            if (scale_ && !(1e-30 < scale_ && scale_ < 1e30)) throw Malformed("the scale is absurd");
        } else if (mode_ == average) {
            window_ = own.size(own["window"]), stride_ = own.size(own["stride"]), before_ = own.size(own["padding"]);
            counts_padding_ = own.flag("counts_padding");
        } else if (mode_ != adaptive_average) {
            before_ = own.size(own["before"]);
        }
        own.require_all_read();
    });
}

float AxisMap::ratio(Index inputs, Index outputs) const {
    if (align_corners_) return outputs > 1 ? float(inputs - 1) / float(outputs - 1) : 0;
    return scale_ ? float(1 / scale_) : float(inputs) / float(outputs);
}

float AxisMap::position(float ratio, Index output) const {
    if (align_corners_) return ratio * float(output);
    // Fused, as in torch 2.14. In 2.9 that depends on the sizes and the layout.
    const float centre = std::fma(ratio, float(output) + 0.5f, -0.5f);
    return mode_ == cubic ? centre : std::max(centre, 0.0f);
}

// torch's kernel for a `small` result ignores the scale if the size stays or doubles. That for a larger, contiguous
// one does not.
Index AxisMap::nearest_to(Index output, Index inputs, Index outputs, bool small) const {
    const float step = ratio(inputs, outputs);
    if (mode_ == nearest_exact) return pixel_at((output + 0.5) * step, inputs);
    if (small && (outputs == inputs || outputs == 2 * inputs)) return output / (outputs / inputs);
    return pixel_at(float(output) * step, inputs);
}

TapTable AxisMap::interpolated(Index inputs, Index outputs) const {
    const Index most = mode_ == linear ? 2 : 4;
    TapTable table{std::vector<Index>(2 * outputs), std::vector<float>(most * outputs), {}, most};
    const float step = ratio(inputs, outputs);
    for (Index i = 0; i < outputs; ++i) {
        const float at = position(step, i);
        const Index pixel = pixel_at(at, inputs);
        const float t = std::clamp(at - float(pixel), 0.0f, 1.0f), u = 1 - t;
        const auto weights = mode_ == linear
                                 ? std::array{u, t, 0.0f, 0.0f}
                                 : std::array{cubic_far(t + 1), cubic_near(t), cubic_near(u), cubic_far(u + 1)};
        // Taps beyond the border read its pixel.
        const auto source = [&](Index tap) { return std::clamp<Index>(pixel + tap + 1 - most / 2, 0, inputs - 1); };
        table.spans[2 * i] = source(0), table.spans[2 * i + 1] = source(most - 1) - source(0) + 1;
        for (Index tap = 0; tap < most; ++tap) table.weights[i * most + source(tap) - source(0)] += weights[tap];
    }
    return table;
}

// As in Pillow: the filter widens as the image shrinks, and is cut at the border. The cubic has a = -0.5.
TapTable AxisMap::antialiased(Index inputs, Index outputs) const {
    if (inputs == outputs) return copied(inputs, outputs, [](Index i) { return i; });
    const float step = ratio(inputs, outputs), width = std::max(step, 1.0f);
    const float reach = mode_ == linear_antialias ? width : 2 * width, shrink = 1.0 / width;
    require(double(step) * outputs <= 2.0 * inputs + 2, "the scale does not fit the sizes");
    const Index most = 2 * Index(std::ceil(reach)) + 1;
    TapTable table{std::vector<Index>(2 * outputs), std::vector<float>(most * outputs), {}, most};
    for (Index i = 0; i < outputs; ++i) {
        const float centre = step * (i + 0.5);
        const Index first = std::clamp<Index>(centre - reach + 0.5, 0, inputs - 1);
        const Index count = std::clamp<Index>(std::min<Index>(centre + reach + 0.5, inputs) - first, 0, most);
        table.spans[2 * i] = first, table.spans[2 * i + 1] = count;
        float *const weights = &table.weights[i * most], total = 0;
        for (Index tap = 0; tap < count; total += weights[tap++]) {
            const float x = std::abs(float((float(tap + first) - centre + 0.5) * shrink));
            weights[tap] = mode_ == linear_antialias ? std::max(1 - x, 0.0f)
                           : x < 1                   ? (1.5f * x - 2.5f) * x * x + 1
                           : x < 2                   ? ((-0.5f * x + 2.5f) * x - 4) * x + 2
                                                     : 0;
        }
        for (Index tap = 0; total && tap < count; ++tap) weights[tap] /= total;
    }
    return table;
}

TapTable AxisMap::averaged(const Bound& bound, Index inputs, Index outputs) const {
    TapTable table{std::vector<Index>(2 * outputs), {}, std::vector<float>(outputs), 0};
    Index window = 0, stride = 0, padding = 0, longest = 0;
    if (mode_ == average) {
        window = bound[window_], stride = bound[stride_], padding = bound[before_];
        require(std::min({window, stride}) >= 1 && padding >= 0 && std::max({window, stride, padding}) <= kLongestAxis,
                "the window, stride or padding is out of range");
    }
    for (Index i = 0; i < outputs; ++i) {
        const Index start = mode_ == average ? i * stride - padding : i * inputs / outputs;
        const Index stop =
            mode_ == average ? std::min(start + window, inputs + padding) : ((i + 1) * inputs + outputs - 1) / outputs;
        const Index first = std::max<Index>(start, 0), count = std::min(stop, inputs) - first;
        require(count > 0, "a window lies outside the image");
        table.spans[2 * i] = first, table.spans[2 * i + 1] = count;
        table.divisors[i] = counts_padding_ ? stop - start : count;
        longest = std::max(longest, count);
    }
    table.weights.assign(longest, 1);
    return table;
}

TapTable AxisMap::taps(const Bound& bound, Index inputs, Index outputs, Index result_sides) const {
    require(std::max(inputs, outputs) <= kLongestAxis, "an image is too large to resample");
    if (mode_ <= nearest_exact) {
        return copied(inputs, outputs, [&](Index i) { return nearest_to(i, inputs, outputs, result_sides <= 128); });
    }
    if (mode_ == linear && inputs == outputs) return copied(inputs, outputs, [](Index i) { return i; });
    if (mode_ <= cubic) return interpolated(inputs, outputs);
    if (mode_ <= cubic_antialias) return antialiased(inputs, outputs);
    if (mode_ <= adaptive_average) return averaged(bound, inputs, outputs);
    const Index before = bound[before_], last = inputs - 1;
    require(-kLongestAxis <= before && before <= kLongestAxis, "the padding is out of range");
    return copied(inputs, outputs, [&](Index i) {
        i -= before;
        return mode_ == replicate ? std::clamp<Index>(i, 0, last) : i > last ? 2 * last - i : std::abs(i);
    });
}

}  // namespace normopt::runtime
