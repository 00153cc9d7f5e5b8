// One build's kernels. This folder is compiled once for each instruction set, and each build shows the rest of the
// library nothing but its table.
#pragma once

#include "boxes.h"
#include "conv.h"
#include "conv_training.h"
#include "indexing.h"
#include "narrow_kernels.h"
#include "pixel_norm.h"
#include "sample.h"

// clang-format off
#define NORMOPT_KERNELS(X)                                                                                             \
    X(activate) X(activate_backward) X(adaptive_avg_pool) X(adaptive_avg_pool_backward) X(argmax_pool) X(attention)    \
    X(batch_norm) X(batch_norm_backward) X(checksum) X(concat_batch_norm) X(conv2d) X(conv2d_input_gradient)           \
    X(conv2d_weight_gradient) X(convolve) X(cumsum) X(free_narrow_pack) X(group_norm) X(group_norm_backward) X(gru)    \
    X(layer_norm) X(lstm) X(matmul) X(max_pool) X(narrow_conv2d) X(narrow_max_pool) X(nms)                             \
    X(pack_conv_weight) X(pack_narrow_weight) X(packed_conv_size) X(pixel_norm) X(pointwise) X(pointwise_float64)      \
    X(put) X(reduce) X(reduce_extreme) X(renorm) X(resample) X(roi_align) X(sample) X(softmax) X(take) X(top_k)        \
    X(variance)
// clang-format on

namespace normopt {

struct Kernels {
    const char* name;     // of the instruction set
    Index panel_columns;  // of a packed float32 weight
#define NORMOPT_MEMBER(kernel) decltype(&normopt::kernel) kernel;
    NORMOPT_KERNELS(NORMOPT_MEMBER)
#undef NORMOPT_MEMBER
};

}  // namespace normopt
