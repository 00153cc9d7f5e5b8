#include "softmax.h"

#include "parallel.h"

namespace normopt {

void softmax(const float* x, float* y, Index rows, Index columns, Index x_pitch, Index y_pitch, int threads) {
    parallel_for(rows, rows * columns * 4, threads, [=](Index begin, Index end) {
        for (Index r = begin; r < end; ++r) {
            float* row = y + r * y_pitch;
            scale_row(row, 1 / exponentiate<full_exp2>(x + r * x_pitch, 1, nullptr, row, columns), row, columns);
        }
    });
}

}  // namespace normopt
