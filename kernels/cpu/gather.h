// Copying a matrix with any strides into rows of neighbouring values.
#pragma once

#include "elements.h"

namespace normopt {

// to[r * to_pitch + c] = from[r * pitch + c * step]
void gather(const float* from, Index pitch, Index step, float* to, Index to_pitch, Index rows, Index columns);

}  // namespace normopt
