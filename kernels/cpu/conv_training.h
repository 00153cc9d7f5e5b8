// A 2-D convolution whose weights change from call to call, and its gradients. All tensors are dense, channels-last
// float32, so that a weight is [out_channels, taps, channels / groups]. The shape is always that of the forward pass.
#pragma once

#include "kernels.h"

namespace normopt {

// The bias may be null.
void conv2d(ConvShape shape, const float* x, const float* weight, const float* bias, float* y, int threads);

void conv2d_input_gradient(ConvShape shape, const float* grad_y, const float* weight, float* grad_x, int threads);

void conv2d_weight_gradient(ConvShape shape, const float* grad_y, const float* x, float* grad_weight, int threads);

}  // namespace normopt
