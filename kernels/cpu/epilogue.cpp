#include "epilogue.h"

#include <algorithm>

namespace normopt {
namespace {

template <int rows, class Function>
void finish_rows(const Epilogue& epilogue, const float* sums, Index sums_stride, Index columns) {
    for_vectors(columns, [=, e = epilogue](Index c, auto lanes) NORMOPT_INLINE_LAMBDA {
        Floats values[rows];
        NORMOPT_UNROLL for (int r = 0; r < rows; ++r) values[r] = load(sums + r * sums_stride + c, lanes);
        finish_column<Function>(e, values, c, lanes);
    });
}

}  // namespace

Finisher finisher_for(Activation act, Index rows) {
    Finisher chosen = nullptr;
    with_activation(act, [&](auto function) {
        using F = decltype(function);
        static constexpr Finisher kAll[kFinishedRows] = {finish_rows<1, F>, finish_rows<2, F>, finish_rows<3, F>,
                                                         finish_rows<4, F>, finish_rows<5, F>, finish_rows<6, F>};
        chosen = kAll[rows - 1];
    });
    return chosen;
}

void finish(const Epilogue& epilogue, const float* sums, Index sums_stride, Index rows, Index columns) {
    Finisher finisher = nullptr;
    for (Index r = 0, count = 0; r < rows; r += count) {
        const Index left = rows - r, next = left <= kFinishedRows ? left : std::min(kFinishedRows, (left + 1) / 2);
        if (next != count) finisher = finisher_for(epilogue.act, count = next);
        finisher(epilogue.at(r, 0), sums + r * sums_stride, sums_stride, columns);
    }
}

}  // namespace normopt
