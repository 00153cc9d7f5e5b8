#include "meter.h"

namespace normopt {

void Totals::add_rows(const float* y, Index stride, double* to, Index rows, Index columns) const {
    for_vectors(columns, [=, pitch = pitch](Index c, auto lanes) NORMOPT_INLINE_LAMBDA {
        Doubles sum{}, squares{};
        for (Index r = 0; r < rows; ++r) {
            const Doubles value = load_wide(y + r * stride + c, lanes);
            sum += value, squares += value * value;
        }
        store(to + c, load(to + c) + sum), store(to + pitch + c, load(to + pitch + c) + squares);
    });
}

}  // namespace normopt
