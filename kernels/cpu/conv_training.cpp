// The forward pass and the input's gradient, which are convolutions as in inference once the weights are packed.
#include "conv_training.h"

#include <cmath>

#include "buffer.h"
#include "conv.h"
#include "parallel.h"
#include "phases.h"
#include "product.h"

namespace normopt {
namespace {

// Whether it is a filter such as a box or Sobel's, with which a direct convolution of whole numbers is exact.
bool is_round(const ConvShape& s, const float* weight) {
    const float* const end = weight + s.out_channels * Panel::depth(s);
    return std::all_of(weight, end, [](float w) { return std::trunc(w * 256) == w * 256; }) &&
           std::any_of(weight, end, [](float w) { return w != 0; });
}

// For a phase of the transposed convolution. Its columns are the weight's innermost axis, so this only copies runs.
void pack_transposed(const ConvShape& phase, const std::vector<Index>& taps, Index all_taps, const float* weight,
                     float* packed, int threads) {
    const Index depth = phase.channels / phase.groups, columns = phase.out_channels / phase.groups;
    if (phase.is_depthwise()) {
        std::vector<float> own;
        for (Index c = 0; c < phase.channels; ++c) {
            for (const Index tap : taps) own.push_back(weight[c * all_taps + tap]);
        }
        return pack_depthwise(phase, own.data(), packed);
    }
    const Index panels = Panel::count(phase) / phase.groups;
    parallel_for(phase.channels, phase.channels * taps.size() * columns, threads, [&](Index begin, Index end) {
        constexpr Index kRows = 16;  // that are read side by side
        for (Index row = begin, stop; row < end; row = stop) {
            const Index group = row / depth;
            stop = std::min({row + kRows, end, (group + 1) * depth});
            for (std::size_t t = 0; t < taps.size(); ++t) {
                for (Index p = 0; p < panels; ++p) {
                    const Panel panel(phase, group * panels + p);
                    float* to = packed + panel.offset + (t * depth + row - group * depth) * panel.width;
                    for (Index k = row; k < stop; ++k, to += panel.width) {
                        const float* from = weight + (k * all_taps + taps[t]) * columns + p * kPanelColumns;
                        for_vectors(panel.columns, [=](Index c, auto lanes)
                                                       NORMOPT_INLINE_LAMBDA { store(to + c, load(from + c, lanes)); });
                    }
                }
            }
        }
    });
}

}  // namespace

void conv2d(ConvShape s, const float* x, const float* weight, const float* bias, float* y, int threads) {
    s.x_pitch = s.channels;
    const Buffer packed(packed_conv_size(s));
    run_with_team(threads, [&] {
        pack_conv_weight(s, weight, packed.data(), threads);
        convolve({s, x, packed.data(), {bias, nullptr, y, 0, s.out_channels}, threads}, !is_round(s, weight));
    });
}

void conv2d_input_gradient(ConvShape s, const float* grad_y, const float* weight, float* grad_x, int threads) {
    std::swap(s.height, s.out_height), std::swap(s.width, s.out_width), std::swap(s.channels, s.out_channels);
    s.x_pitch = s.channels;
    run_with_team(threads, [&] {
        for (Index number = 0; number < Phase::count(s); ++number) {
            const Phase phase(s, number);
            Index origin;
            const ConvShape own = phase.bound(s, origin);
            if (own.out_height < 1 || own.out_width < 1) continue;
            const Buffer packed(packed_conv_size(own));
            pack_transposed(own, phase.taps(s), s.taps(), weight, packed.data(), threads);
            const Epilogue out{nullptr, nullptr, grad_x + origin * s.out_channels, 0, s.out_channels};
            convolve({own, grad_y, packed.data(), out, threads}, true);
        }
    });
}

}  // namespace normopt
