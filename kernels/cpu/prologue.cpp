#include "prologue.h"

#include "activations.h"

namespace normopt {

void Prologue::apply(const float* x, Index pitch, Index first, Index rows, Index channels, float* to) const {
    with_activation(act, [&](auto function) {
        const float *gains = scale + (origin + first) / pixels * channels, *const added = shift;
        x += first * pitch;
        for (Index left = pixels - (origin + first) % pixels; rows--; x += pitch, to += channels) {
            for_vectors(channels, [&](Index c, auto lanes) NORMOPT_INLINE_LAMBDA {
                const Floats value = load(x + c, lanes), gain = load(gains + c, lanes);
                store(to + c, function.forward(added ? value * gain + load(added + c, lanes) : value * gain), lanes);
            });
            if (!--left) left = pixels, gains += channels;
        }
    });
}

}  // namespace normopt
