#include <algorithm>
#include <atomic>
#include <cmath>

#include "moments.h"

namespace normopt {
namespace {

template <class T>
struct VarianceWriter : Reduction::Sink {
    T *spread, *mean;
    double count, inverse_freedom;
    bool root;
    mutable std::atomic<bool> finite{true};

    void receive(Index first, Index outputs, const Moments* moments) const override {
        constexpr Index kBatch = 256;
        float values[kBatch];
        for (Index done = 0; done < outputs; done += kBatch) {
            const Index size = std::min(kBatch, outputs - done);
            const Moments* from = moments + done;
            for (Index i = 0; i < size; ++i) {
                const double variance = from[i].squares * inverse_freedom;
                values[i] = root ? std::sqrt(variance) : variance;
            }
            convert(values, spread + first + done, size);
            if (!mean) continue;
            for (Index i = 0; i < size; ++i) values[i] = from[i].sum / count;
            convert(values, mean + first + done, size);
            if (!std::all_of(values, values + size, [](float value) { return std::isfinite(value); })) finite = false;
        }
    }
};

}  // namespace

bool variance(DType dtype, const void* x, void* spread, void* mean, std::vector<Index> sizes, bool last_is_reduced,
              double correction, bool root, int threads) {
    const Reduction reduction(sizes, last_is_reduced, Precision::exact);
    return with_type(dtype, [&](auto type) {
        using T = decltype(type);
        VarianceWriter<T> writer;
        writer.spread = static_cast<T*>(spread);
        writer.mean = static_cast<T*>(mean);
        writer.count = reduction.count();
        writer.inverse_freedom = 1 / std::max(0.0, writer.count - correction);
        writer.root = root;
        reduction.run(dtype, x, threads, writer);
        return writer.finite.load();
    });
}

}  // namespace normopt
