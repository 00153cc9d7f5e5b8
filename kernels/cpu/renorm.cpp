// Scales each slice of an [outer, slices, inner] tensor whose p-norm exceeds a limit.
#include <algorithm>
#include <cmath>

#include "aligned_floats.h"
#include "doubles.h"
#include "exponential.h"
#include "parallel.h"

namespace normopt {
namespace {

// A norm folds a term of each element together, and takes a root at the end. Zero is neutral in every one.
struct Summed {
    template <class V>
    static NORMOPT_INLINE V fold(V a, V b) {
        return a + b;
    }
};
struct OneNorm : Summed {
    NORMOPT_INLINE Floats term(Floats x) const { return abs(x); }
    double root(double sum) const { return sum; }
};
struct TwoNorm : Summed {
    NORMOPT_INLINE Floats term(Floats x) const { return x * x; }
    double root(double sum) const { return std::sqrt(sum); }
};
struct PowerNorm : Summed {
    double p;
    NORMOPT_INLINE Floats term(Floats x) const { return pow(abs(x), float(p)); }
    double root(double sum) const { return std::pow(sum, 1 / p); }
};
struct MaxNorm {
    NORMOPT_INLINE Floats term(Floats x) const { return abs(x); }
    // As integers, magnitudes keep their order and NaN is the largest.
    static NORMOPT_INLINE Floats fold(Floats a, Floats b) { return Floats(Ints(a) > Ints(b) ? Ints(a) : Ints(b)); }
    static double fold(double a, double b) { return a > b || a != a ? a : b; }
    double root(double largest) const { return largest; }
};

// Terms are folded in floats this many times, and then moved to doubles.
constexpr Index kFloatTerms = 32;
constexpr Index kMaxColumns = 4096;
constexpr Index kShortRun = 128;
constexpr Index kRowsAtOnce = 4;

template <class T, class Norm>
struct Renorm {
    const T* x;
    T* y;
    Index outer, slices, inner;
    Norm norm;
    double p, maxnorm, *norms;

    double fold_run(const T* from, Index length) const {
        double result = 0;
        for (Index done = 0; done < length; done += 4 * kFloatTerms * kLanes) {
            const Index end = std::min(length, done + 4 * kFloatTerms * kLanes);
            Floats chains[4] = {};
            Index i = done;
            for (; i + 4 * kLanes <= end; i += 4 * kLanes) {
                for (int k = 0; k < 4; ++k) chains[k] = norm.fold(chains[k], norm.term(load(from + i + k * kLanes)));
            }
            Floats all = norm.fold(norm.fold(chains[0], chains[1]), norm.fold(chains[2], chains[3]));
            for_vectors(end - i,
                        [&](Index j, auto lanes) { all = norm.fold(all, norm.term(load(from + i + j, lanes))); });
            if constexpr (std::is_base_of_v<Summed, Norm>) {
                result += total(widen(all));
            } else {
                for (int lane = 0; lane < kLanes; ++lane) result = norm.fold(result, double(all[lane]));
            }
        }
        return result;
    }

    // For a slice whose terms left the range of a float: one element at a time, relative to the largest.
    double careful_norm(Index slice) const {
        const auto for_magnitudes = [&](auto body) {
            for (Index row = 0; row < outer; ++row) {
                const T* from = x + (row * slices + slice) * inner;
                for (Index i = 0; i < inner; ++i) body(std::fabs(double(load_one(from + i))));
            }
        };
        double largest = 0, sum = 0;
        for_magnitudes([&](double value) { largest = std::max(largest, value); });
        if (largest == 0 || std::isinf(largest)) return largest;
        for_magnitudes([&](double value) { sum += std::pow(value / largest, p); });
        return largest * std::pow(sum, 1 / p);
    }

    float factor_of(Index slice, double folded) const {
        constexpr double kUnderflow = 1e-25;
        double length = norm.root(folded);
        if (std::isinf(folded) || (folded < kUnderflow && maxnorm < norm.root(kUnderflow)))
            length = careful_norm(slice);
        if (norms) norms[slice] = length;
        return length > maxnorm ? maxnorm / (length + 1e-7) : 1;  // torch's formula
    }

    // Finishes one slice before the next, while it is in cache.
    void along_runs(Index first, Index last) const {
        for (Index slice = first; slice < last; ++slice) {
            double folded = 0;
            for (Index row = 0; row < outer; ++row) {
                folded = norm.fold(folded, fold_run(x + (row * slices + slice) * inner, inner));
            }
            const float factor = factor_of(slice, folded);
            for (Index row = 0; row < outer; ++row) {
                const T* from = x + (row * slices + slice) * inner;
                T* to = y + (row * slices + slice) * inner;
                for_vectors(inner, [=](Index i, auto lanes) NORMOPT_INLINE_LAMBDA {
                    prefetch(from, i + inner);
                    store(to + i, load(from + i, lanes) * factor, lanes);
                });
            }
        }
    }

    // Folds rows [begin, end) of a matrix into one value per column.
    void fold_columns(const T* from, Index pitch, Index begin, Index end, Index columns, double* folded) const {
        alignas(64) float block[kMaxColumns];
        for (Index start = begin; start < end; start += kFloatTerms * kRowsAtOnce) {
            const Index stop = std::min(end, start + kFloatTerms * kRowsAtOnce);
            std::fill_n(block, round_up(columns, kLanes), 0.0f);
            for (Index row = start; row < stop; row += kRowsAtOnce) {
                with_count<kRowsAtOnce>(std::min(kRowsAtOnce, stop - row), [&](auto rows) NORMOPT_INLINE_LAMBDA {
                    const T* top = from + row * pitch;
                    for_vectors(columns, [&](Index i, auto lanes) NORMOPT_INLINE_LAMBDA {
                        Floats terms = norm.term(load(top + i, lanes));
                        for (Index r = 1; r < rows; ++r) {
                            terms = norm.fold(terms, norm.term(load(top + r * pitch + i, lanes)));
                        }
                        store(block + i, norm.fold(load(block + i), terms));
                    });
                });
            }
            for (Index i = 0; i < columns; ++i) folded[i] = norm.fold(folded[i], double(block[i]));
        }
    }

    // For short runs: the tensor is a matrix of `outer` rows, in which a slice owns `inner` adjacent columns.
    void down_columns(int threads) const {
        const Index columns = slices * inner, elements = outer * columns;
        const Index blocks = ceil_div(columns, kMaxColumns);
        const Index most_parts = std::min<Index>({64, outer / 16, elements / kParallelElements});
        const Index parts = most_parts < 2 ? 1 : most_parts / 2 * 2;
        std::vector<double> folded(parts * columns);
        parallel_for(parts * blocks, elements, threads, [&](Index begin, Index end) {
            for (Index task = begin; task < end; ++task) {
                const Index part = task / blocks, first = task % blocks * kMaxColumns;
                fold_columns(x + first, columns, outer * part / parts, outer * (part + 1) / parts,
                             std::min(kMaxColumns, columns - first), &folded[part * columns + first]);
            }
        });
        for (Index part = 1; part < parts; ++part) {
            for (Index i = 0; i < columns; ++i) folded[i] = norm.fold(folded[i], folded[part * columns + i]);
        }

        // The factors repeat until they fill whole vectors, so narrow rows are scaled several at a time.
        const Index rows_at_once = columns < 512 && outer >= 4 * kLanes ? kLanes : 1;
        const AlignedFloats storage(rows_at_once * columns);
        float* factors = storage.data();
        for (Index slice = 0; slice < slices; ++slice) {
            double all = 0;
            for (Index i = 0; i < inner; ++i) all = norm.fold(all, folded[slice * inner + i]);
            std::fill_n(&factors[slice * inner], inner, factor_of(slice, all));
        }
        for (Index row = 1; row < rows_at_once; ++row) std::copy_n(&factors[0], columns, &factors[row * columns]);

        parallel_for(ceil_div(outer, rows_at_once), elements, threads, [&](Index begin, Index end) {
            const Index period = rows_at_once * columns;
            for (Index start = begin * period; start < end * period; start += period) {
                const T* from = x + start;
                T* to = y + start;
                for_vectors(std::min(period, elements - start), [=](Index i, auto lanes) NORMOPT_INLINE_LAMBDA {
                    store(to + i, load(from + i, lanes) * load(factors + i, lanes), lanes);
                });
            }
        });
    }

    void run(int threads) const {
        if (inner < kShortRun && (outer > 1 || inner == 1)) return down_columns(threads);
        parallel_for(slices, outer * slices * inner, threads,
                     [&](Index first, Index last) { along_runs(first, last); });
    }
};

}  // namespace

void renorm(DType dtype, const void* x, void* y, Index outer, Index slices, Index inner, double p, double maxnorm,
            double* norms, int threads) {
    with_type(dtype, [&](auto type) {
        using T = decltype(type);
        const auto run = [&](auto norm) {
            const T* from = static_cast<const T*>(x);
            Renorm<T, decltype(norm)>{from, static_cast<T*>(y), outer, slices, inner, norm, p, maxnorm, norms}.run(
                threads);
        };
        if (p == 1) return run(OneNorm{});
        if (p == 2) return run(TwoNorm{});
        if (std::isinf(p)) return run(MaxNorm{});
        run(PowerNorm{{}, p});
    });
}

}  // namespace normopt
