#include <cmath>

#include "normalize.h"

namespace normopt {
namespace {

Slab whole_batch(DType dtype, Index batch, Index channels, Index pixels, bool channels_last) {
    const bool uncached = outgrows_cache(dtype, batch * channels * pixels);
    if (channels_last) return {dtype, batch * pixels, channels, 1, uncached};
    return {dtype, batch, channels, pixels, uncached};
}

template <class Observed>
void update_running(DType dtype, void* running, Index channels, double momentum, Observed observed) {
    if (!running) return;
    std::vector<float> values = read_floats(dtype, running, channels, 0.0f);
    for (Index c = 0; c < channels; ++c) values[c] = momentum * observed(c) + (1 - momentum) * values[c];
    write_floats(dtype, values, running);
}

// In floats, and in loops that vectorise: on a small tensor this is as much work as the tensor itself.
void set_from_running(Coefficients& coefficients, Index channels, const Parameters& parameters, DType dtype,
                      const void* running_mean, const void* running_var, double eps, double* statistics) {
    const std::vector<float> mean = read_floats(dtype, running_mean, channels, 0.0f);
    std::vector<float> rstd = read_floats(dtype, running_var, channels, 1.0f);
    for (float& value : rstd) value = 1 / std::sqrt(value + float(eps));
    float* scale = coefficients[Coefficients::scale];
    for (Index c = 0; c < channels; ++c) scale[c] = rstd[c] * parameters.weight[c];
    convert(mean.data(), coefficients[Coefficients::centre], channels);
    convert(parameters.bias.data(), coefficients[Coefficients::shift], channels);
    for (Index c = 0; statistics && c < channels; ++c) statistics[c] = mean[c], statistics[channels + c] = rstd[c];
}

}  // namespace

void batch_norm(DType dtype, const void* x, const void* residual, void* y, Index batch, Index channels, Index pixels,
                bool channels_last, DType parameter_dtype, const void* weight, const void* bias, void* running_mean,
                void* running_var, bool training, double momentum, double eps, Activation act, double* statistics,
                int threads) {
    const Slab slab = whole_batch(dtype, batch, channels, pixels, channels_last);
    const Parameters parameters(parameter_dtype, weight, bias, channels);
    Coefficients coefficients(channels);

    if (training) {
        std::vector<Moments> moments(channels);
        Reduction({slab.outer, channels, slab.inner}, true, precision_for(eps)).run(dtype, x, threads, moments.data());
        const double count = batch * pixels;
        for (Index c = 0; c < channels; ++c) {
            const double mean = moments[c].sum / count, rstd = 1 / std::sqrt(moments[c].squares / count + eps);
            coefficients.set_forward(c, mean, rstd, parameters.weight[c], parameters.bias[c]);
            if (statistics) statistics[c] = mean, statistics[channels + c] = rstd;
        }
        update_running(parameter_dtype, running_mean, channels, momentum,
                       [&](Index c) { return moments[c].sum / count; });
        update_running(parameter_dtype, running_var, channels, momentum,
                       [&](Index c) { return moments[c].squares / (count - 1); });
    } else {
        set_from_running(coefficients, channels, parameters, parameter_dtype, running_mean, running_var, eps,
                         statistics);
    }
    normalize(slab, coefficients, x, residual, act, y, threads);
}

void concat_batch_norm(DType dtype, std::vector<Index> addresses, std::vector<Index> widths, void* y, Index rows,
                       Index channels, DType parameter_dtype, const void* weight, const void* bias,
                       const void* running_mean, const void* running_var, double eps, Activation act, int threads) {
    const Parameters parameters(parameter_dtype, weight, bias, channels);
    Coefficients coefficients(channels + kLanes);  // a piece may start anywhere, and is still loaded in whole vectors
    set_from_running(coefficients, channels, parameters, parameter_dtype, running_mean, running_var, eps, nullptr);
    normalize_pieces({dtype, rows, channels, 1, false}, coefficients, addresses, widths, act, y, threads);
}

void batch_norm_backward(DType dtype, const void* grad_y, const void* x, const void* residual, void* grad_x,
                         void* grad_residual, Index batch, Index channels, Index pixels, bool channels_last,
                         DType parameter_dtype, const void* weight, const void* bias, void* grad_weight,
                         void* grad_bias, bool training, Activation act, const double* statistics, int threads) {
    const Slab slab = whole_batch(dtype, batch, channels, pixels, channels_last);
    const Parameters parameters(parameter_dtype, weight, bias, channels);
    const double *mean = statistics, *rstd = statistics + channels, count = batch * pixels;
    Coefficients coefficients(channels);
    for (Index c = 0; c < channels; ++c) {
        coefficients.set_forward(c, mean[c], rstd[c], parameters.weight[c], parameters.bias[c]);
    }

    Upstream upstream{grad_y, x, residual, act};
    if (training || grad_residual || grad_weight || grad_bias) {
        std::vector<GradientSums> sums(channels);
        sum_gradients(slab, coefficients, upstream, grad_residual, sums.data(), threads);
        std::vector<float> weight_sums(channels), bias_sums(channels);
        for (Index c = 0; c < channels; ++c) {
            const double product = sums[c].times_normalized(mean[c], rstd[c]), share = parameters.weight[c] / count;
            coefficients.set_backward(c, mean[c], rstd[c], sums[c].plain * share, product * share);
            weight_sums[c] = product;
            bias_sums[c] = sums[c].plain;
        }
        write_floats(parameter_dtype, weight_sums, grad_weight);
        write_floats(parameter_dtype, bias_sums, grad_bias);
    }
    // The residual's gradient is already past the activation: one tensor to read in place of two. A 16-bit copy of it
    // has lost bits that the sums above had, and would no longer cancel against them.
    if (grad_residual && dtype == DType::float32) upstream = {grad_residual, x, nullptr, Activation::none};
    if (grad_x) input_gradient(slab, coefficients, upstream, !training, grad_x, threads);
}

}  // namespace normopt
