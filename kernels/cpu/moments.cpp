// Deviations from a pivot, and their squares, are summed over parts of at most kPartElements, and the parts are merged
// by the update of Chan, Golub and LeVeque. The pivot is the average of a few of the part's values, so it lies within
// sqrt(count) standard deviations of the mean, and the final subtraction cancels at most 14 bits. Doubles can spare
// those, and no float's square overflows or underflows in them. Floats are twice as quick; when they were used and
// more than 3 bits cancelled, or they overflowed, the part is summed again in doubles.
#include "moments.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "parallel.h"

namespace normopt {
namespace {

constexpr Index kPartElements = 16384;
constexpr Index kMaxColumns = 1024;  // their three rows of doubles stay in the first-level cache
constexpr Index kRowsAtOnce = 8;
constexpr Index kFloatTerms = 32;
constexpr Index kPrefetchBytes = 2048;

// Exact for equal values. Never infinite, which would make the sum NaN where it should be infinite.
NORMOPT_INLINE Floats pivot_from(Floats a, Floats b, Floats c, Floats d) {
    const Floats average = a + ((b - a) + (c - a) + (d - a)) * 0.25f;
    return abs(average) < INFINITY ? average : Floats{};
}

NORMOPT_INLINE Moments about_mean(double pivot, double sum, double squares, double count, double inverse_count) {
    return {pivot * count + sum, squares - sum * sum * inverse_count};
}

Moments merge(Moments a, double count_a, Moments b, double count_b) {
    const double gap = b.sum / count_b - a.sum / count_a;
    return {a.sum + b.sum, a.squares + b.squares + gap * gap * (count_a * count_b / (count_a + count_b))};
}

// Sums of deviations from a pivot, in Floats or in Doubles.
template <class V>
struct Sums {
    static constexpr bool kWide = std::is_same_v<V, Doubles>;

    static NORMOPT_INLINE V as_wide_as_sums(Floats x) {
        if constexpr (kWide) {
            return widen(x);
        } else {
            return x;
        }
    }

    static NORMOPT_INLINE bool trustworthy(Moments moments, double squares_about_pivot) {
        return kWide || (squares_about_pivot <= 8 * moments.squares && squares_about_pivot < INFINITY);
    }

    template <class T, class Lanes>
    NORMOPT_INLINE V deviation(const T* from, Lanes lanes) const {
        if constexpr (kWide) {
            return load_wide(from, lanes) - pivot;
        } else {
            return load(from, lanes) - pivot;
        }
    }

    NORMOPT_INLINE void add(V d) {
        sum += d;
        squares += d * d;
    }

    // As a tree, so that only one addition in four waits for the one before.
    template <class T, class Lanes>
    NORMOPT_INLINE void add_four(const T* from, Index stride, Lanes lanes) {
        const V a = deviation(from, lanes), b = deviation(from + stride, lanes);
        const V c = deviation(from + 2 * stride, lanes), d = deviation(from + 3 * stride, lanes);
        sum += (a + b) + (c + d);
        squares += a * a + b * b + c * c + d * d;
    }

    V pivot, sum{}, squares{};
};

}  // namespace

Reduction::Reduction(const std::vector<Index>& sizes, bool last_is_reduced, Precision precision)
    : precision_(precision) {
    Index stride = 1;
    int place = last_is_reduced ? 0 : 1;
    for (auto size = sizes.rbegin(); size != sizes.rend(); stride *= *size++, ++place) {
        const bool reduced = place % 2 == 0;
        (reduced ? count_ : outputs_) *= *size;
        if (place == 0) {
            run_ = *size;
        } else if (place == 1) {
            width_ = *size;
        } else if (place == 2) {
            steps_ = {*size, stride};
        } else {
            (reduced ? reduced_ : kept_).push_back({*size, stride});
        }
    }
    const Index rows = count_ / run_;
    by_columns_ = run_ == 1 || (run_ <= 128 && rows >= kRowsAtOnce);
    if (by_columns_) {
        const Index blocks = ceil_div(width_, kMaxColumns / run_);
        block_ = std::min(round_up(ceil_div(width_, blocks), kLanes), kMaxColumns / run_);
        // Small enough that a single block of columns still gives every thread work.
        const Index enough = round_up(ceil_div(8 * kPartElements, std::min(block_, width_) * run_), kRowsAtOnce);
        const Index longest = std::min(std::max<Index>(enough, 512), kPartElements / run_);
        part_ = round_up(ceil_div(rows, ceil_div(rows, longest)), kRowsAtOnce) * run_;
    } else {
        part_ = round_up(ceil_div(count_, ceil_div(count_, kPartElements)), 4 * kLanes);
        block_ = std::clamp<Index>(kPartElements / part_, 1, kMaxColumns);
    }
    block_ = std::min(block_, width_);
    parts_ = ceil_div(count_, part_);
}

Index Reduction::offset(const std::vector<Axis>& axes, Index position) {
    Index offset = 0;
    for (const Axis& axis : axes) {
        offset += position % axis.size * axis.stride;
        position /= axis.size;
    }
    return offset;
}

Index Reduction::row_offset(Index row) const {
    if (row < steps_.size) return row * steps_.stride;
    return row % steps_.size * steps_.stride + offset(reduced_, row / steps_.size);
}

// The moments of elements [begin, end) of each output. Returns false if sums of type V were not good enough.
template <class V, class T>
bool Reduction::measure(const T* x, Index outputs, Index begin, Index end, Moments* moments) const {
    return by_columns_ ? down_columns<V>(x, outputs, begin, end, moments)
                       : along_runs<V>(x, outputs, begin, end, moments);
}

// With one output in all lanes.
template <class V, class T>
bool Reduction::along_runs(const T* x, Index outputs, Index begin, Index end, Moments* moments) const {
    const Index first_row = begin ? begin / run_ : 0, skipped = begin - first_row * run_;
    const Index start = row_offset(first_row) + skipped;
    const double count = end - begin, inverse_count = 1 / count;
    for (Index output = 0; output < outputs; ++output, x += run_) {
        const T* from = x + start;
        Index length = std::min(run_ - skipped, end - begin), left = end - begin;
        // From near the start, which has been prefetched.
        const Index reach = std::min<Index>(length, 256);
        const auto sample = [&](Index eighths) { return broadcast(load_one(from + reach * eighths / 8)); };
        const Floats pivot = pivot_from(sample(1), sample(3), sample(5), sample(7));
        Doubles sum{}, squares{};
        for (Index row = first_row;;) {
            for (Index i = 0; i < length;) {
                const Index stop = std::min(length, i + kFloatTerms * kLanes);
                Sums<V> block{Sums<V>::as_wide_as_sums(pivot)};
                for (; i + 4 * kLanes <= stop; i += 4 * kLanes) {
                    for (Index line = 0; line < 4 * kLanes; line += 64 / sizeof(T)) {
                        prefetch(from, i + line + kPrefetchBytes / sizeof(T));
                    }
                    block.add_four(from + i, kLanes, Full{});
                }
                for_vectors(stop - i, [&](Index j, auto lanes) NORMOPT_INLINE_LAMBDA {
                    prefetch(from, i + j + kPrefetchBytes / sizeof(T));
                    block.add(block.as_wide_as_sums(pad(load(from + i + j, lanes), pivot, lanes)) - block.pivot);
                });
                i = stop;
                sum += widen(block.sum);
                squares += widen(block.squares);
            }
            if ((left -= length) == 0) break;
            from = x + row_offset(++row);
            length = std::min(run_, left);
        }
        const double square = total(squares);
        moments[output] = about_mean(pivot[0], total(sum), square, count, inverse_count);
        if (!Sums<V>::trustworthy(moments[output], square)) return false;
    }
    return true;
}

// With one column in each lane. An output's columns share a pivot, so their sums simply add.
template <class V, class T>
bool Reduction::down_columns(const T* x, Index outputs, Index begin, Index end, Moments* moments) const {
    alignas(64) float pivots[kMaxColumns];
    alignas(64) double sums[kMaxColumns], squares[kMaxColumns];
    const Index columns = outputs * run_, stride = steps_.stride, first = begin / run_, last = end / run_;

    const auto sample = [&](Index eighths) { return x + row_offset(first + (last - first) * eighths / 8); };
    const T *a = sample(1), *b = sample(3), *c = sample(5), *d = sample(7);
    for_vectors(columns, [&](Index i, auto lanes) {
        store(pivots + i, pivot_from(load(a + i, lanes), load(b + i, lanes), load(c + i, lanes), load(d + i, lanes)));
        store(sums + i, Doubles{});
        store(squares + i, Doubles{});
    });
    for (Index i = 0; run_ > 1 && i < columns; i += run_) {
        std::fill_n(pivots + i, run_, std::accumulate(pivots + i, pivots + i + run_, 0.0) / run_);
    }

    for (Index row = first, step = first % steps_.size; row < last;) {
        const Index rows = std::min({kRowsAtOnce, steps_.size - step, last - row});
        const T* from = x + row_offset(row);
        with_count<kRowsAtOnce>(rows, [&](auto how_many) NORMOPT_INLINE_LAMBDA {
            for_vectors(columns, [&](Index i, auto lanes) NORMOPT_INLINE_LAMBDA {
                Sums<V> block{Sums<V>::as_wide_as_sums(load(pivots + i))};
                prefetch_rows(from, stride, kRowsAtOnce, how_many, i);
                Index r = 0;
                for (; r + 4 <= how_many; r += 4) block.add_four(from + r * stride + i, stride, lanes);
                for (; r < how_many; ++r) block.add(block.deviation(from + r * stride + i, lanes));
                store(sums + i, load(sums + i) + widen(block.sum));
                store(squares + i, load(squares + i) + widen(block.squares));
            });
        });
        row += rows;
        step = step + rows < steps_.size ? step + rows : 0;
    }

    const double count = end - begin, inverse_count = 1 / count;
    for (Index output = 0, i = 0; output < outputs; ++output) {
        double sum = 0, square = 0;
        for (const Index next = i + run_; i < next; ++i) sum += sums[i], square += squares[i];
        moments[output] = about_mean(pivots[i - 1], sum, square, count, inverse_count);
        if (!Sums<V>::trustworthy(moments[output], square)) return false;
    }
    return true;
}

template <class T>
void Reduction::run(const T* x, int threads, const Sink& sink) const {
    const Index blocks = ceil_div(width_, block_), tiles = outputs_ / width_;
    std::vector<Moments> partial(parts_ > 1 ? parts_ * outputs_ : 0);

    parallel_for(tiles * parts_ * blocks, outputs_ * count_, threads, [&](Index first_task, Index last_task) {
        Moments whole[kMaxColumns];
        for (Index task = first_task; task < last_task; ++task) {
            // Tasks follow memory: the parts of one long run are adjacent, and otherwise the blocks are.
            const Index tile = task / (parts_ * blocks), within = task % (parts_ * blocks);
            const Index part = count_ == run_ ? within % parts_ : within / blocks;
            const Index column = (count_ == run_ ? within / parts_ : within % blocks) * block_;
            const Index first = tile * width_ + column, outputs = std::min(block_, width_ - column);
            const Index begin = part * part_, end = std::min(begin + part_, count_);
            const T* from = x + offset(kept_, tile) + column * run_;
            Moments* moments = parts_ > 1 ? &partial[part * outputs_ + first] : whole;
            if (precision_ == Precision::exact || !measure<Floats>(from, outputs, begin, end, moments)) {
                measure<Doubles>(from, outputs, begin, end, moments);
            }
            if (parts_ == 1) sink.receive(first, outputs, whole);
        }
    });
    if (parts_ == 1) return;

    parallel_for(outputs_, partial.size(), threads, [&](Index first, Index last) {
        for (Index part = 1; part < parts_; ++part) {
            const double before = part * part_, added = std::min(part_, count_ - part * part_);
            const Moments* next = &partial[part * outputs_];
            for (Index i = first; i < last; ++i) partial[i] = merge(partial[i], before, next[i], added);
        }
        sink.receive(first, last - first, &partial[first]);
    });
}

void Reduction::run(DType dtype, const void* x, int threads, const Sink& sink) const {
    with_type(dtype, [&](auto type) { run(static_cast<const decltype(type)*>(x), threads, sink); });
}

void Reduction::run(DType dtype, const void* x, int threads, Moments* moments) const {
    struct Keep : Sink {
        Moments* to;
        void receive(Index first, Index count, const Moments* from) const override {
            std::copy_n(from, count, to + first);
        }
    } keep;
    keep.to = moments;
    run(dtype, x, threads, keep);
}

}  // namespace normopt
