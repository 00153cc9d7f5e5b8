#include "pixel_norm.h"

#include <cmath>

#include "normalize.h"
#include "parallel.h"

namespace normopt {
namespace {

// So many pixels with few channels make one row, which fills its vectors.
Index pixels_per_row(Index pixels, Index channels) {
    Index count = 1;
    while ((count * channels < 4 * kLanes || (count * channels % kLanes && count * channels < 16 * kLanes)) &&
           pixels % (2 * count) == 0) {
        count *= 2;
    }
    return count;
}

// Of `count` parts of `each` elements, which lie `step` apart.
Moments merged(const Moments* parts, Index count, Index step, double each) {
    Moments whole{};
    for (Index i = 0; i < count; ++i) whole.sum += parts[i * step].sum;
    for (Index i = 0; i < count; ++i) {
        const double gap = (parts[i * step].sum - whole.sum / count) / each;
        whole.squares += parts[i * step].squares + (count > 1 ? gap * gap * each : 0);
    }
    return whole;
}

template <class Function>
void normalize_rows(const float* x, const Coefficients& coefficients, const Epilogue& out, Index begin, Index end,
                    Index columns) {
    const float *const centres = coefficients[Coefficients::centre], *const scales = coefficients[Coefficients::scale];
    const auto some = [&](Index row, auto count) NORMOPT_INLINE_LAMBDA {
        const Epilogue e = out.at(row, 0);
        for_vectors(columns, [&](Index c, auto lanes) NORMOPT_INLINE_LAMBDA {
            Floats values[count.value];
            NORMOPT_UNROLL for (int r = 0; r < count.value; ++r) {
                values[r] = (load(x + (row + r) * columns + c, lanes) - load(centres + c)) * load(scales + c);
            }
            prefetch_rows(x, columns, row + 2 * count, count, c);
            finish_column<Function>(e, values, c, lanes);
        });
    };
    for (; begin + 4 <= end; begin += 4) some(begin, std::integral_constant<int, 4>{});
    for (; begin < end; ++begin) some(begin, std::integral_constant<int, 1>{});
}

}  // namespace

void pixel_norm(const float* x, Epilogue out, Index batch, Index pixels, Index channels, Index groups,
                const float* weight, double eps, const double* moments, int threads) {
    const Index each = channels / groups, elements = pixels * channels, read = pixels_per_row(pixels, channels);
    const bool dense = out.stride == channels && (!out.residual || out.residual_stride == channels);
    const Index written = dense ? read : 1, columns = written * channels;
    const Reduction reduction({pixels / read, read * groups, each}, true, precision_for(eps));
    std::vector<float> slopes;
    for (Index i = 0; out.slope && i < written; ++i) slopes.insert(slopes.end(), out.slope, out.slope + channels);

    parallel_outside_or_inside(batch, batch * elements, threads, [&](Index begin, Index end, int inside) {
        std::vector<Moments> parts(std::max(read * groups, moments ? channels : 0));
        Coefficients coefficients(columns);
        for (Index sample = begin; sample < end; ++sample) {
            const double* const given = moments ? moments + 2 * sample * channels : nullptr;
            const bool known =
                given && std::all_of(given, given + 2 * channels, [](double v) { return std::isfinite(v); });
            for (Index c = 0; known && c < channels; ++c) parts[c] = {given[c] * pixels, given[channels + c]};
            if (!known) reduction.run(DType::float32, x + sample * elements, inside, parts.data());
            for (Index g = 0; g < groups; ++g) {
                const Moments whole = known ? merged(&parts[g * each], each, 1, pixels)
                                            : merged(&parts[g], read, groups, pixels / read * each);
                const double mean = whole.sum / (pixels * each),
                             rstd = 1 / std::sqrt(whole.squares / (pixels * each) + eps);
                for (Index first = 0; first < columns; first += channels) {
                    for (Index c = g * each; c < (g + 1) * each; ++c) {
                        coefficients.set_forward(first + c, mean, rstd, weight ? weight[c] : 1,
                                                 out.bias ? out.bias[c] : 0);
                    }
                }
            }
            Epilogue own = out.at(sample * pixels, 0);
            own.bias = coefficients[Coefficients::shift], own.slope = out.slope ? slopes.data() : nullptr;
            own.stride *= written, own.residual_stride *= written;
            parallel_for(pixels / written, elements, inside, [&](Index row, Index end_row) {
                with_activation(out.act, [&](auto function) {
                    normalize_rows<decltype(function)>(x + sample * elements, coefficients, own, row, end_row, columns);
                });
            });
        }
    });
}

}  // namespace normopt
