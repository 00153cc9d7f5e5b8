// The part of an LSTM that has to go step by step.
#include "buffer.h"
#include "conv.h"
#include "functions.h"
#include "parallel.h"

namespace normopt {

void lstm(Conv recurrence, const float* x, const float* hidden, const float* cell, float* y, float* last_cell,
          Index steps, Index batch, bool reverse) {
    ConvShape& s = recurrence.shape;
    const Index width = s.x_pitch = s.channels;
    const int threads = recurrence.threads;
    s.batch = batch, s.height = s.width = s.out_height = s.out_width = 1;
    const Buffer gates(batch * 4 * width);
    const auto sigmoid = [](Floats z) NORMOPT_INLINE_LAMBDA { return 1.0f / (1.0f + exp2(z * -kLog2E)); };
    for (Index done = 0; done < steps; ++done) {
        const Index step = reverse ? steps - 1 - done : done;
        float* const out = y + step * batch * width;
        recurrence.x = hidden;
        recurrence.out = {nullptr, x + step * batch * 4 * width, gates.data(), 4 * width, 4 * width};
        convolve(recurrence, false);
        parallel_for(batch, batch * 4 * width, threads, [&](Index begin, Index end) {
            for (Index row = begin; row < end; ++row) {
                for_vectors(width, [&](Index c, auto lanes) NORMOPT_INLINE_LAMBDA {
                    const auto gate = [&](Index n) { return load(gates.data() + (row * 4 + n) * width + c, lanes); };
                    const Index at = row * width + c;
                    const Floats state =
                        sigmoid(gate(1)) * load(cell + at, lanes) + sigmoid(gate(0)) * hyperbolic_tangent(gate(2));
                    store(last_cell + at, state, lanes);
                    store(out + at, sigmoid(gate(3)) * hyperbolic_tangent(state), lanes);
                });
            }
        });
        hidden = out, cell = last_cell;
    }
}

}  // namespace normopt
