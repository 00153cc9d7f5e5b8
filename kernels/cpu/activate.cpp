// An activation by itself, and its gradient.
#include "activations.h"
#include "parallel.h"

namespace normopt {
namespace {

// Calls body(activation, i, lanes) for each vector.
template <class Body>
void for_all(Index count, Activation act, int threads, Body body) {
    constexpr Index kRun = 1024;
    with_activation(act, [&](auto activation) {
        parallel_for(ceil_div(count, kRun), count, threads, [&](Index begin, Index end) {
            const Index first = begin * kRun;
            for_vectors(std::min(end * kRun, count) - first,
                        [=](Index i, auto lanes) NORMOPT_INLINE_LAMBDA { body(activation, first + i, lanes); });
        });
    });
}

}  // namespace

void activate(const float* x, float* y, Index count, Activation act, int threads) {
    for_all(count, act, threads, [=](auto activation, Index i, auto lanes) NORMOPT_INLINE_LAMBDA {
        store(y + i, activation.forward(load(x + i, lanes)), lanes);
    });
}

void activate_backward(const float* grad_y, const float* x, float* grad_x, Index count, Activation act, int threads) {
    for_all(count, act, threads, [=](auto activation, Index i, auto lanes) NORMOPT_INLINE_LAMBDA {
        store(grad_x + i, activation.backward(load(x + i, lanes), load(grad_y + i, lanes)), lanes);
    });
}

}  // namespace normopt
