#include "conv.h"
#include "elements.h"

namespace normopt {

namespace {

void activate_run(const float* x, float* y, Index count, Activation act) {
    with_activation(act, [=](auto function) {
        constexpr int kAtOnce = 4;
        Index i = 0;
        for (; i + kAtOnce * kLanes <= count; i += kAtOnce * kLanes) {
            Floats values[kAtOnce];
            NORMOPT_UNROLL for (int j = 0; j < kAtOnce; ++j) values[j] = load(x + i + j * kLanes);
            activate_all<decltype(function)>(values);
            NORMOPT_UNROLL for (int j = 0; j < kAtOnce; ++j) store(y + i + j * kLanes, values[j]);
        }
        for_vectors(count - i, [=](Index j, auto lanes) NORMOPT_INLINE_LAMBDA {
            store(y + i + j, function.forward(load(x + i + j, lanes)), lanes);
        });
    });
}

}  // namespace

void activate(float* y, Index rows, Index columns, Index stride, Activation act) {
    if (act == Activation::none) return;
    if (columns == stride) columns *= rows, rows = 1;
    for (Index r = 0; r < rows; ++r) activate_run(y + r * stride, y + r * stride, columns, act);
}

}  // namespace normopt
