// Products of two activations in bfloat16, by the instruction that multiplies a pair in each lane.
#pragma once

#include "narrow_pixels.h"
#include "product.h"

namespace normopt {

// Rounds a panel of [depth, width] floats. `as_pairs` leaves [depth / 2, width] pairs, whose last may end in a zero.
void round_panel(float* panel, Index depth, Index width, bool as_pairs);

// y[rows, columns] = x * panel, where the rows of x are pairs too. It needs the "bf16" microkernel.
void multiply_pairs(const BFloat16* x, Index x_pitch, Index rows, const float* panel, Index pairs, Index columns,
                    float* y, Index y_pitch);

}  // namespace normopt
