#include "conv.h"
#include "parallel.h"

namespace normopt {

void activate(float* y, Index rows, Index columns, Index stride, Activation act) {
    if (act == Activation::none) return;
    if (columns == stride) columns *= rows, rows = 1;
    with_activation(act, [=](auto function) {
        for (Index r = 0; r < rows; ++r) {
            for_vectors(columns, [=, row = y + r * stride](Index i, auto lanes) NORMOPT_INLINE_LAMBDA {
                store(row + i, function.forward(load(row + i, lanes)), lanes);
            });
        }
    });
}

void activation(const float* x, float* y, Index count, Activation act, int threads) {
    parallel_for(count, count, threads, [=](Index begin, Index end) {
        with_activation(act, [=](auto function) {
            for_vectors(end - begin, [=](Index i, auto lanes) NORMOPT_INLINE_LAMBDA {
                store(y + begin + i, function.forward(load(x + begin + i, lanes)), lanes);
            });
        });
    });
}

}  // namespace normopt
