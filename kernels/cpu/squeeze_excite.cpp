// Weighs each channel by a gate that two small linear layers compute from the channels' means.
#include <algorithm>

#include "buffer.h"
#include "conv.h"
#include "doubles.h"
#include "parallel.h"

namespace normopt {
namespace {

// Rows are summed in pieces of this many, which keeps the rounding small and lets threads share one image.
constexpr Index kPieceRows = 128;

void sum_rows(const float* x, float* sums, Index rows, Index channels) {
    std::fill_n(sums, channels, 0.0f);
    Index row = 0;
    for (; row + 4 <= rows; row += 4) {
        const float* in = x + row * channels;
        for_vectors(channels, [=](Index c, auto lanes) NORMOPT_INLINE_LAMBDA {
            const auto at = [=](Index r) NORMOPT_INLINE_LAMBDA { return load(in + r * channels + c, lanes); };
            store(sums + c, load(sums + c, lanes) + ((at(0) + at(1)) + (at(2) + at(3))), lanes);
        });
    }
    for (; row < rows; ++row) {
        for (Index c = 0; c < channels; ++c) sums[c] += x[row * channels + c];
    }
}

// y[batch, outputs] = x[batch, inputs] * weight[outputs, inputs] + bias, four outputs at a time.
void linear(const float* x, const float* weight, const float* bias, float* y, Index batch, Index inputs, Index outputs,
            int threads) {
    constexpr int kAtOnce = 4;
    parallel_for(ceil_div(outputs, kAtOnce), batch * inputs * outputs, threads, [=](Index begin, Index end) {
        for (Index first = begin * kAtOnce; first < end * kAtOnce; first += kAtOnce) {
            const float* rows[kAtOnce];
            for (int j = 0; j < kAtOnce; ++j) rows[j] = weight + std::min(first + j, outputs - 1) * inputs;
            for (Index n = 0; n < batch; ++n) {
                Floats sums[kAtOnce] = {};
                for_vectors(inputs, [&](Index i, auto lanes) NORMOPT_INLINE_LAMBDA {
                    const Floats value = load(x + n * inputs + i, lanes);
                    prefetch(rows[0], kAtOnce * (inputs + i));
                    prefetch(rows[0], kAtOnce * (inputs + i) + 16);
                    NORMOPT_UNROLL for (int j = 0; j < kAtOnce; ++j) sums[j] += value * load(rows[j] + i, lanes);
                });
                NORMOPT_UNROLL for (int j = 0; j < kAtOnce; ++j) {
                    if (first + j < outputs)
                        y[n * outputs + first + j] = total(widen(sums[j])) + (bias ? bias[first + j] : 0);
                }
            }
        }
    });
}

}  // namespace

void squeeze_excite(const float* x, const float* residual, float* y, Index batch, Index pixels, Index channels,
                    Index hidden, const float* reduce_weight, const float* reduce_bias, const float* expand_weight,
                    const float* expand_bias, bool hard_gate, float scale, Activation inner_act, Activation act,
                    int threads) {
    const Index pieces = ceil_div(pixels, kPieceRows), elements = batch * pixels * channels;
    const Buffer sums(batch * pieces * channels), means(batch * channels), inner(batch * hidden),
        gates(batch * channels);
    parallel_for(batch * pieces, elements, threads, [&](Index begin, Index end) {
        for (Index i = begin; i < end; ++i) {
            const Index first = pixels * (i % pieces) / pieces, last = pixels * (i % pieces + 1) / pieces;
            sum_rows(x + (i / pieces * pixels + first) * channels, sums.data() + i * channels, last - first, channels);
        }
    });
    for (Index n = 0; n < batch; ++n) {
        sum_rows(sums.data() + n * pieces * channels, means.data() + n * channels, pieces, channels);
    }
    for (Index i = 0; i < batch * channels; ++i) means.data()[i] /= pixels;

    linear(means.data(), reduce_weight, reduce_bias, inner.data(), batch, channels, hidden, threads);
    activate(inner.data(), batch, hidden, hidden, inner_act);
    linear(inner.data(), expand_weight, expand_bias, gates.data(), batch, hidden, channels, threads);
    for_vectors(batch * channels, [&](Index i, auto lanes) {
        const Floats z = load(gates.data() + i, lanes);
        const Floats gate = hard_gate ? Relu6::forward(z + 3.0f) / 6.0f : 1.0f / (1.0f + exp2(z * -kLog2E));
        store(gates.data() + i, gate * scale, lanes);
    });

    parallel_for(batch * pixels, elements, threads, [&](Index begin, Index end) {
        with_activation(act, [=, gates = gates.data()](auto function) {
            for (Index row = begin; row < end; ++row) {
                const float* gate = gates + row / pixels * channels;
                for_vectors(channels, [=](Index c, auto lanes) NORMOPT_INLINE_LAMBDA {
                    const Index at = row * channels + c;
                    const Floats weighed = load(x + at, lanes) * load(gate + c, lanes);
                    store(y + at, function.forward(residual ? weighed + load(residual + at, lanes) : weighed), lanes);
                });
            }
        });
    });
}

}  // namespace normopt
