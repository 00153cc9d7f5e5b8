// The kernels on a detector's boxes, which give what torchvision's do. They trust their arguments, but no box's values.
#pragma once

#include "kernels.h"

namespace normopt {

// `boxes` is [count, 4], as x1, y1, x2, y2. Takes them in `order`, and keeps each whose intersection over union with
// every box that it has kept is not above `threshold`. Moves those to the front of `order`, and returns how many.
Index nms(const float* boxes, Index* order, Index count, double threshold);

// x has the `shape` and `strides` of [N, C, H, W]. `boxes` is [count, 5], each an image's number and a box in units of
// 1 / `scale` pixels. y is [count, C, out_height, out_width], the mean of each bin's bilinear samples. A bin has
// `samples` along each side; or if that is not positive, one for each pixel. `aligned` puts pixels' centres at halves.
// Throws `Declined` for a box that is not finite, is on no image, or would have a negative number of samples along a
// side, or over 2^20.
void roi_align(const float* x, const std::vector<Index>& shape, const std::vector<Index>& strides, const float* boxes,
               Index count, float* y, Index out_height, Index out_width, float scale, Index samples, bool aligned,
               int threads);

}  // namespace normopt
