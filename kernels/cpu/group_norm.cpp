// Also standardises weights: that is a group norm of one sample, with each output channel a group.
#include <algorithm>
#include <cmath>

#include "normalize.h"
#include "parallel.h"

namespace normopt {
namespace {

// Cuts the tensor into slabs of whole groups. Each is read twice in a row, so the second reading comes from cache.
struct Grouping {
    Grouping(DType dtype, Index batch, Index channels, Index pixels, bool channels_last, Index groups)
        : group_channels(channels / groups), all_groups(batch * groups), count(group_channels * pixels) {
        // Channels-last groups interleave, so a slab is a sample. Other groups are taken a few at a time if they
        // are small, to spread the cost of starting a slab.
        constexpr Index kSlabElements = 4096;
        slab_groups = channels_last ? groups : std::clamp<Index>(kSlabElements / count, 1, groups);
        while (groups % slab_groups) --slab_groups;
        const Index width = slab_groups * group_channels;
        const bool uncached = outgrows_cache(dtype, batch * channels * pixels);
        slab = channels_last ? Slab{dtype, pixels, width, 1, uncached} : Slab{dtype, 1, width, pixels, uncached};
        slabs = all_groups / slab_groups;
        slab_bytes = slab.elements() * element_bytes(dtype);
    }

    const void* at(const void* tensor, Index index) const {
        return static_cast<const char*>(tensor) + index * slab_bytes;
    }
    void* at(void* tensor, Index index) const { return static_cast<char*>(tensor) + index * slab_bytes; }

    // Calls body(channel of the slab) for each channel of one of the slab's groups.
    template <class Body>
    void for_channels(Index group, Body body) const {
        for (Index c = group * group_channels; c < (group + 1) * group_channels; ++c) body(c);
    }

    Index group_channels, all_groups, count, slab_groups, slabs, slab_bytes;
    Slab slab;
};

}  // namespace

void group_norm(DType dtype, const void* x, void* y, Index batch, Index channels, Index pixels, bool channels_last,
                Index groups, DType parameter_dtype, const void* weight, const void* bias, double eps, Activation act,
                double* statistics, int threads) {
    const Grouping grouping(dtype, batch, channels, pixels, channels_last, groups);
    const Slab slab = grouping.slab;
    const Parameters parameters(parameter_dtype, weight, bias, channels);
    const Reduction reduction({slab.outer, grouping.slab_groups, grouping.group_channels * slab.inner}, true,
                              precision_for(eps));
    const Index elements = batch * channels * pixels;

    parallel_outside_or_inside(grouping.slabs, elements, threads, [&](Index begin, Index end, int inside) {
        std::vector<Moments> moments(grouping.slab_groups);
        Coefficients coefficients(slab.channels);
        for (Index s = begin; s < end; ++s) {
            reduction.run(dtype, grouping.at(x, s), inside, moments.data());
            const Index first = s * slab.channels % channels;
            for (Index g = 0; g < grouping.slab_groups; ++g) {
                const double mean = moments[g].sum / grouping.count;
                const double rstd = 1 / std::sqrt(moments[g].squares / grouping.count + eps);
                grouping.for_channels(g, [&](Index c) {
                    coefficients.set_forward(c, mean, rstd, parameters.weight[first + c], parameters.bias[first + c]);
                });
                const Index group = s * grouping.slab_groups + g;
                if (statistics) statistics[group] = mean, statistics[grouping.all_groups + group] = rstd;
            }
            normalize(slab, coefficients, grouping.at(x, s), nullptr, act, grouping.at(y, s), inside);
        }
    });
}

void group_norm_backward(DType dtype, const void* grad_y, const void* x, void* grad_x, Index batch, Index channels,
                         Index pixels, bool channels_last, Index groups, DType parameter_dtype, const void* weight,
                         const void* bias, void* grad_weight, void* grad_bias, Activation act, const double* statistics,
                         int threads) {
    const Grouping grouping(dtype, batch, channels, pixels, channels_last, groups);
    const Slab slab = grouping.slab;
    const Parameters parameters(parameter_dtype, weight, bias, channels);
    // Each sample's share of the parameters' gradients, added in order at the end.
    std::vector<double> weight_shares(batch * channels), bias_shares(batch * channels);
    const Index elements = batch * channels * pixels;

    parallel_outside_or_inside(grouping.slabs, elements, threads, [&](Index begin, Index end, int inside) {
        std::vector<GradientSums> sums(slab.channels);
        Coefficients coefficients(slab.channels);
        for (Index s = begin; s < end; ++s) {
            const double *mean = statistics + s * grouping.slab_groups, *rstd = mean + grouping.all_groups;
            const Index first = s * slab.channels % channels;
            const float *gamma = &parameters.weight[first], *beta = &parameters.bias[first];
            for (Index g = 0; g < grouping.slab_groups; ++g) {
                grouping.for_channels(
                    g, [&](Index c) { coefficients.set_forward(c, mean[g], rstd[g], gamma[c], beta[c]); });
            }
            const Upstream upstream{grouping.at(grad_y, s), grouping.at(x, s), nullptr, act};
            sum_gradients(slab, coefficients, upstream, nullptr, sums.data(), inside);
            for (Index g = 0; g < grouping.slab_groups; ++g) {
                double plain = 0, product = 0;
                grouping.for_channels(g, [&](Index c) {
                    const Index share = s * slab.channels + c;
                    bias_shares[share] = sums[c].plain;
                    weight_shares[share] = sums[c].times_normalized(mean[g], rstd[g]);
                    plain += gamma[c] * bias_shares[share];
                    product += gamma[c] * weight_shares[share];
                });
                grouping.for_channels(g, [&](Index c) {
                    coefficients.set_backward(c, mean[g], rstd[g], plain / grouping.count, product / grouping.count);
                });
            }
            if (grad_x) input_gradient(slab, coefficients, upstream, false, grouping.at(grad_x, s), inside);
        }
    });

    const auto write_total = [&](std::vector<double>& shares, void* to) {
        for (Index sample = 1; sample < batch; ++sample) {
            for (Index c = 0; c < channels; ++c) shares[c] += shares[sample * channels + c];
        }
        write_floats(parameter_dtype, {shares.begin(), shares.begin() + channels}, to);
    };
    write_total(weight_shares, grad_weight);
    write_total(bias_shares, grad_bias);
}

}  // namespace normopt
