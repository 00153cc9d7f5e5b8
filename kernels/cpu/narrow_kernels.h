// As kernels.h, for int8 and 16-bit floats, in the scheme of normopt/layers/narrow.py.
#pragma once

#include "kernels.h"
#include "microkernels.h"

namespace normopt {

// Channels-last pixels, `pitch` elements apart, which Python passes as a tuple. A uint8 q is (q - zero_point) * scale.
struct Pixels {
    void* data;
    Index pitch;
    Element element;
    float scale;
    int zero_point;
    // Each channel is multiplied by its gain as it is read or written. Only those of a float32 x may be other than
    // positive, or have a further row for each run of so many pixels.
    const float* gains = nullptr;
    Index run = 0;
};

// Thrown by a kernel that finds values which it cannot serve. Python sees `Unsupported`.
struct Declined {
    const char* reason;
};

// The weight is int8 where `element` is uint8, and otherwise of that element; and ordered as for `pack_conv_weight`.
// `microkernel` names one that `choose_microkernel` gave for this build. Returns what `narrow_conv2d` takes as its
// `pack`, which must be freed.
struct NarrowPack;
Index pack_narrow_weight(ConvShape shape, Element element, std::string_view microkernel, const void* weight,
                         int threads);
void free_narrow_pack(NarrowPack* pack);

// As `convolve` of conv.h, on x in the element and on the grid of `rounded`. x is that already, or is float32; and then
// a pitch of 0 says that it is planar, with fewer than 16 channels. `other` is the residual, and its data may be null.
// A float32 y is rounded to its grid, or for bfloat16 to that, unless its scale is 0. Only int8 has a `weight_scale`,
// and only x can be float16. The shape's pitches are not used.
void narrow_conv2d(ConvShape shape, const NarrowPack* pack, Pixels x, Pixels rounded, const float* weight_scale,
                   const float* bias, Pixels other, Pixels y, Activation act, int threads);

// `max_pool` on uint8 or bfloat16, whose pitches the shape must give.
void narrow_max_pool(ConvShape shape, Element element, const void* x, void* y, int threads);

}  // namespace normopt
