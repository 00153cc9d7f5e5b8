// Deviations from a pivot, and their squares, are summed in double precision, where no float's square overflows or
// underflows. The pivot is the first value of a part of at most kPartElements. It lies within sqrt(count) standard
// deviations of the mean, so the final subtraction cancels at most 14 of the 53 bits. Parts are merged by the update
// of Chan, Golub and LeVeque.
#include "moments.h"

#include <algorithm>
#include <cmath>

#include "parallel.h"

namespace normopt {
namespace {

constexpr Index kPartElements = 16384;
constexpr Index kMaxColumns = 1024;  // their three rows of doubles stay in the first-level cache
constexpr Index kRowsAtOnce = 8;
constexpr Index kPrefetchBytes = 4096;

// An infinite pivot would make the sum NaN where it should be infinite.
NORMOPT_INLINE float pivot_from(float first) { return std::isfinite(first) ? first : 0.0f; }

NORMOPT_INLINE Moments about_mean(double pivot, double sum, double squares, double count, double inverse_count) {
    return {pivot * count + sum, squares - sum * sum * inverse_count};
}

Moments merge(Moments a, double count_a, Moments b, double count_b) {
    const double gap = b.sum / count_b - a.sum / count_a;
    return {a.sum + b.sum, a.squares + b.squares + gap * gap * (count_a * count_b / (count_a + count_b))};
}

struct Sums {
    Doubles sum{}, squares{};

    NORMOPT_INLINE void add(Doubles deviation) {
        sum += deviation;
        squares += deviation * deviation;
    }
};

}  // namespace

Reduction::Reduction(const std::vector<Index>& sizes, bool last_is_reduced) {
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
        part_ = round_up(ceil_div(count_, ceil_div(count_, kPartElements)), 2 * kLanes);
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

// The moments of elements [begin, end) of each output, with one output in all lanes.
template <class T>
void Reduction::along_runs(const T* x, Index outputs, Index begin, Index end, Moments* moments) const {
    const auto row_offset = [&](Index row) {
        return row % steps_.size * steps_.stride + offset(reduced_, row / steps_.size);
    };
    const Index first_row = begin / run_, skipped = begin % run_, start = row_offset(first_row) + skipped;
    const double count = end - begin, inverse_count = 1 / count;
    for (Index output = 0; output < outputs; ++output, x += run_) {
        const T* from = x + start;
        const Floats pivot = broadcast(pivot_from(load_one(from)));
        const Doubles wide_pivot = widen(pivot);
        Sums even, odd;
        Index length = std::min(run_ - skipped, end - begin), left = end - begin;
        for (Index row = first_row;;) {
            Index i = 0;
            for (; i + 2 * kLanes <= length; i += 2 * kLanes) {
                for (Index line = 0; line < 2 * kLanes; line += 64 / sizeof(T)) {
                    prefetch(from, i + line + kPrefetchBytes / sizeof(T));
                }
                even.add(load_wide(from + i) - wide_pivot);
                odd.add(load_wide(from + i + kLanes) - wide_pivot);
            }
            for_vectors(length - i, [&](Index j, auto lanes) NORMOPT_INLINE_LAMBDA {
                even.add(widen(pad(load(from + i + j, lanes), pivot, lanes)) - wide_pivot);
            });
            if ((left -= length) == 0) break;
            from = x + row_offset(++row);
            length = std::min(run_, left);
        }
        moments[output] =
            about_mean(pivot[0], total(even.sum + odd.sum), total(even.squares + odd.squares), count, inverse_count);
    }
}

// The same with one column in each lane. An output's columns share a pivot, so their sums simply add.
template <class T>
void Reduction::down_columns(const T* x, Index outputs, Index begin, Index end, Moments* moments) const {
    alignas(64) double pivots[kMaxColumns], sums[kMaxColumns], squares[kMaxColumns];
    const Index columns = outputs * run_, padded = round_up(columns, kLanes), stride = steps_.stride;
    std::fill_n(sums, padded, 0.0);
    std::fill_n(squares, padded, 0.0);

    for (Index row = begin / run_, last = end / run_; row < last;) {
        const Index step = row % steps_.size, rows = std::min({kRowsAtOnce, steps_.size - step, last - row});
        const T* from = x + step * stride + offset(reduced_, row / steps_.size);
        if (row * run_ == begin) {
            for_vectors(columns, [&](Index i, auto lanes) {
                const Floats first = load(from + i, lanes);
                store(pivots + i, widen(abs(first) < INFINITY ? first : Floats{}));
            });
            for (Index i = 0; run_ > 1 && i < columns; i += run_) std::fill_n(pivots + i + 1, run_ - 1, pivots[i]);
        }
        const auto add_rows = [&](auto how_many) NORMOPT_INLINE_LAMBDA {
            for_vectors(columns, [&](Index i, auto lanes) NORMOPT_INLINE_LAMBDA {
                const Doubles pivot = load(pivots + i);
                Sums column{load(sums + i), load(squares + i)};
                for (Index r = 0; r < how_many; ++r) {
                    prefetch(from, (r + kRowsAtOnce) * stride + i);
                    column.add(load_wide(from + r * stride + i, lanes) - pivot);
                }
                store(sums + i, column.sum);
                store(squares + i, column.squares);
            });
        };
        rows == kRowsAtOnce ? add_rows(std::integral_constant<Index, kRowsAtOnce>{}) : add_rows(rows);
        row += rows;
    }

    const double count = end - begin, inverse_count = 1 / count;
    for (Index output = 0, i = 0; output < outputs; ++output) {
        double sum = 0, square = 0;
        for (const Index next = i + run_; i < next; ++i) sum += sums[i], square += squares[i];
        moments[output] = about_mean(pivots[i - 1], sum, square, count, inverse_count);
    }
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
            if (by_columns_) {
                down_columns(from, outputs, begin, end, moments);
            } else {
                along_runs(from, outputs, begin, end, moments);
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
