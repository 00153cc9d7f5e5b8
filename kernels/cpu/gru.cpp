// The part of a GRU that has to go step by step.
#include "buffer.h"
#include "conv.h"
#include "functions.h"
#include "parallel.h"

namespace normopt {

void gru(Conv recurrence, const float* bias, const float* x, const float* hidden, float* y, Index steps, Index batch,
         bool reverse) {
    ConvShape& s = recurrence.shape;
    const Index width = s.x_pitch = s.channels;
    const int threads = recurrence.threads;
    s.batch = batch, s.height = s.width = s.out_height = s.out_width = 1;
    const Buffer gates(batch * 3 * width);
    const auto sigmoid = [](Floats z) NORMOPT_INLINE_LAMBDA { return 1.0f / (1.0f + exp2(z * -kLog2E)); };
    for (Index done = 0; done < steps; ++done) {
        const Index step = reverse ? steps - 1 - done : done;
        const float* const in = x + step * batch * 3 * width;
        float* const out = y + step * batch * width;
        recurrence.x = hidden;
        recurrence.out = {bias, nullptr, gates.data(), 0, 3 * width};
        convolve(recurrence, false);
        parallel_for(batch, batch * 3 * width, threads, [&](Index begin, Index end) {
            for (Index row = begin; row < end; ++row) {
                for_vectors(width, [&](Index c, auto lanes) NORMOPT_INLINE_LAMBDA {
                    const auto gate = [&](const float* of, Index n) {
                        return load(of + (row * 3 + n) * width + c, lanes);
                    };
                    const Floats reset = sigmoid(gate(in, 0) + gate(gates.data(), 0));
                    const Floats update = sigmoid(gate(in, 1) + gate(gates.data(), 1));
                    const Floats fresh = hyperbolic_tangent(gate(in, 2) + reset * gate(gates.data(), 2));
                    const Index at = row * width + c;
                    store(out + at, fresh + update * (load(hidden + at, lanes) - fresh), lanes);
                });
            }
        });
        hidden = out;
    }
}

}  // namespace normopt
