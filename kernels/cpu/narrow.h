// What the parts of a narrow convolution share.
#pragma once

#include <memory>
#include <vector>

#include "elements.h"
#include "narrow_kernels.h"

namespace normopt {

using Byte = std::uint8_t;

constexpr Index kLine = 64;  // bytes of a cache line, and of a row of an AMX tile

constexpr Index element_bytes(Element element) {
    return element == Element::uint8 ? 1 : element == Element::float32 ? 4 : 2;
}

// The order of a window's bytes: a line for each row of each frame of the kernel, which holds that row's taps and is
// whole cache lines.
struct WindowOrder {
    WindowOrder(const ConvShape& s, Element element)
        : dense(s.dilation_width == 1 || s.kernel_width == 1),
          pixel(s.channels * element_bytes(element)),
          tap(dense ? pixel : round_up(pixel, kLine)),
          line(round_up(s.kernel_width * tap, kLine)) {}

    bool dense;  // whether a line's taps are neighbours in the image
    Index pixel, tap, line;
};

// Some columns of the weight, as a list of steps in any order. Each has its own place in the window, so a grouped
// convolution is one that lacks most steps.
struct NarrowPanel {
    const Byte* weights;       // [steps, vectors, step_bytes / 4, kLanes, 4 bytes]
    Index first_place, steps;  // in the pack's `places`, which panels share where they can
    Index twinned;             // so many go in twos first, whose sum still fits 16 bits
    int vectors;
};

struct NarrowPack {
    Microkernel kernel;
    Index width;  // columns from one panel to the next
    std::vector<NarrowPanel> panels;
    std::vector<std::int32_t> places, column_sums;
    std::shared_ptr<Byte> weights;  // for the float32 microkernel, as `pack_conv_weight` leaves them
    Index bytes;
};

struct NarrowConv {
    ConvShape shape;
    const NarrowPack& pack;
    Pixels x, rounded;  // the input; and the element and grid that it is multiplied in
    const float *weight_scale, *bias;
    Pixels other, y;
    Activation act;
    int threads;
};

void convolve_by_dots(const NarrowConv& conv);
void convolve_by_floats(const NarrowConv& conv);

}  // namespace normopt
