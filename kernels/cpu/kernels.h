// The functions that Python and the runtime call. They take raw addresses of dense, non-empty tensors, and trust every
// argument.
#pragma once

#include <cstdint>
#include <vector>

#include "shape.h"

namespace normopt {

enum class DType { float32, float16, bfloat16 };

constexpr Index element_bytes(DType dtype) { return dtype == DType::float32 ? 4 : 2; }

// normopt/ops/native/guards.py numbers these in the same order.
enum class Activation { none, relu, relu6, silu, gelu, hardswish, gelu_tanh };

// `sizes` lists the axes in memory order, with neighbours of the same kind merged, so that kept and reduced axes
// alternate. Writes the variance, or its `root`, and the mean unless that is null. Returns whether those means are
// finite.
bool variance(DType dtype, const void* x, void* spread, void* mean, std::vector<Index> sizes, bool last_is_reduced,
              double correction, bool root, int threads);

// The normalisations see x as [batch, channels, pixels], or as [batch, pixels, channels] if `channels_last`.
// `statistics` holds all the means, then all the values of 1 / sqrt(variance + eps): one per channel for batch norm,
// one per sample and group for group norm. The forward kernels fill it unless it is null.
// The residual, weight, bias, running statistics and each gradient to be written may be null too.

void batch_norm(DType dtype, const void* x, const void* residual, void* y, Index batch, Index channels, Index pixels,
                bool channels_last, DType parameter_dtype, const void* weight, const void* bias, void* running_mean,
                void* running_var, bool training, double momentum, double eps, Activation act, double* statistics,
                int threads);

// Inference on channels-last tensors that are joined along the channels on the way. Piece i is at `addresses[i]`, and
// is [rows, widths[i]].
void concat_batch_norm(DType dtype, std::vector<Index> addresses, std::vector<Index> widths, void* y, Index rows,
                       Index channels, DType parameter_dtype, const void* weight, const void* bias,
                       const void* running_mean, const void* running_var, double eps, Activation act, int threads);

void batch_norm_backward(DType dtype, const void* grad_y, const void* x, const void* residual, void* grad_x,
                         void* grad_residual, Index batch, Index channels, Index pixels, bool channels_last,
                         DType parameter_dtype, const void* weight, const void* bias, void* grad_weight,
                         void* grad_bias, bool training, Activation act, const double* statistics, int threads);

void group_norm(DType dtype, const void* x, void* y, Index batch, Index channels, Index pixels, bool channels_last,
                Index groups, DType parameter_dtype, const void* weight, const void* bias, double eps, Activation act,
                double* statistics, int threads);

void group_norm_backward(DType dtype, const void* grad_y, const void* x, void* grad_x, Index batch, Index channels,
                         Index pixels, bool channels_last, Index groups, DType parameter_dtype, const void* weight,
                         const void* bias, void* grad_weight, void* grad_bias, Activation act, const double* statistics,
                         int threads);

// On `count` floats; y may be x. A ReLU's gradient may be given its result in place of x.
void activate(const float* x, float* y, Index count, Activation act, int threads);
void activate_backward(const float* grad_y, const float* x, float* grad_x, Index count, Activation act, int threads);

// Both see x as [images, height, width, channels]. An NCHW tensor is N * C images of one channel.
void adaptive_avg_pool(DType dtype, const void* x, void* y, Index images, Index height, Index width, Index channels,
                       Index out_height, Index out_width, int threads);

void adaptive_avg_pool_backward(DType dtype, const void* grad_y, void* grad_x, Index images, Index height, Index width,
                                Index channels, Index out_height, Index out_width, int threads);

// Sees x as [outer, slices, inner]. Writes each slice's norm to `norms` unless that is null.
void renorm(DType dtype, const void* x, void* y, Index outer, Index slices, Index inner, double p, double maxnorm,
            double* norms, int threads);

// On channels-last tensors, with the window and its padding given as for a convolution. There is no dilation.
void max_pool(ConvShape shape, const float* x, float* y, int threads);

// The kernels from here on serve programs, and take float32. A pitch is the distance from one row to the next.

// What an instruction of `pointwise` does. kernels/runtime/adapters.cpp names these.
enum class Operation {
    copy,
    add,
    sub,
    mul,
    div,
    mul_add,
    at_least,
    at_most,
    abs,
    sqrt,
    exp,
    sigmoid,
    tanh,
    log,
    log1p,
    expm1,
    erf,
    sin,
    cos,
    floor,
    round,
    trunc,
    whole,  // truncates, and throws `Declined` from 2^24 on, where a float32 no longer holds every integer
    pow,
    atan2,
    remainder,
    floor_divide,
    less,  // a comparison gives 1 or 0
    less_equal,
    equal,
    where,  // the second argument where the first is not 0, and elsewhere the third
    activation
};

constexpr const char* kInexactInteger = "an integer is too large, or comes from a division by zero or a NaN";

// How a tensor of `pointwise` holds its values, which are float32 in between. It takes the first four.
enum class ValueType { float32, uint8, int32, int64, int8, int16, float16, bfloat16, float64 };

// Evaluates a formula at each point of a grid of `sizes`, which has at least two axes. `tensors` holds an address and
// a stride per axis for each input, and then for the result. An instruction of `code` is an Operation and three
// arguments, which number the inputs and then the instructions; an activation's second is which one. The last gives
// the result, which may be the very memory of an input.
void pointwise(const std::vector<Index>& sizes, const std::vector<Index>& tensors, const std::vector<ValueType>& types,
               const std::vector<Index>& code, int threads);

// Likewise in float64, and on every type. An integer wraps round into its type, and is declined from 2^53 on.
void pointwise_float64(const std::vector<Index>& sizes, const std::vector<Index>& tensors,
                       const std::vector<ValueType>& types, const std::vector<Index>& code, int threads);

// LayerNorm on each row, or without `centre`, RMSNorm. The weight and bias may be null, and y may be x.
void layer_norm(const float* x, float* y, Index rows, Index columns, Index x_pitch, Index y_pitch, const float* weight,
                const float* bias, float eps, bool centre, int threads);

void softmax(const float* x, float* y, Index rows, Index columns, Index x_pitch, Index y_pitch, int threads);

// Sees x as [outer, terms, inner], and writes the sum or the `mean` of the terms.
void reduce(const float* x, float* y, Index outer, Index terms, Index inner, bool mean, int threads);

// Likewise, the `largest` or else the least of the terms. A NaN among them is the result.
void reduce_extreme(const float* x, float* y, Index outer, Index terms, Index inner, bool largest, int threads);

// Likewise, the running sums or `products` of the terms, which are kept in double precision as torch does it.
void cumsum(const float* x, float* y, Index outer, Index terms, Index inner, bool products, int threads);

// A batch of matrices, which is numbered by nested loops of these sizes and strides.
struct Matrices {
    float* data;
    int loops;
    const Index *sizes, *strides;
    Index rows, columns, pitch, step;  // the step is from one column to the next

    float* at(Index item) const {
        float* start = data;
        for (int loop = loops - 1; loop >= 0; item /= sizes[loop--]) start += item % sizes[loop] * strides[loop];
        return start;
    }
};

// y = a * b. Only b may have a step other than 1.
void matmul(Matrices a, Matrices b, Matrices y, Index batch, int threads);

// What attention multiplies: floats; those rounded to bfloat16; or the same as pairs, which needs AVX512-BF16.
enum class Operands { floats, rounded, pairs };

// y = softmax(q * k * scale + bias) * v, so k is already transposed. Only k and v may have a step other than 1. The
// bias's data may be null. With `safe`, a row whose scores are all minus infinity gives zeros.
void attention(Matrices q, Matrices k, Matrices v, Matrices bias, Matrices y, Index batch, float scale, bool safe,
               Operands operands, int threads);

// One direction of one layer. x is [steps, batch, 4 * width]: the input's share of torch's four gates, with the biases.
// `recurrence` has the 1x1 filter for the state's share. y is [steps, batch, width], and each state is [batch, width].
struct Conv;
void lstm(Conv recurrence, const float* x, const float* hidden, const float* cell, float* y, float* last_cell,
          Index steps, Index batch, bool reverse);

// Likewise with torch's three gates. The state's share has a `bias` of its own, which may be null.
void gru(Conv recurrence, const float* bias, const float* x, const float* hidden, float* y, Index steps, Index batch,
         bool reverse);

// How one axis is resampled. For each position of the result:
struct Taps {
    const Index* spans;    // the first input that it reads, and how many
    const float* weights;  // `most` apart; with 0, all positions have the same
    Index most;
    const float* divisors;  // or null. A pixel's sum is divided once, by the product of its two.
};

// Any linear map on channels-last images that treats rows and columns separately: resizing, or average pooling.
void resample(const float* x, float* y, Index batch, Index height, Index width, Index channels, Index out_height,
              Index out_width, Index x_pitch, Index y_pitch, Taps down, Taps across, int threads);

// That of docs/native-file.md, for the part of a tensor that starts `offset` bytes in, which must be a multiple of 8.
// The parts' checksums add up to the tensor's, so threads may read it in any order.
std::uint64_t checksum(const void* data, Index bytes, Index offset);

}  // namespace normopt
