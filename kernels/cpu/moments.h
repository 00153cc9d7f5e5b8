// Mean and variance in one pass over memory.
#pragma once

#include <vector>

#include "doubles.h"

namespace normopt {

struct Moments {
    double sum;
    double squares;  // of the deviations from the mean
};

enum class Precision {
    exact,  // sums in doubles: the results are right to the last bit of a float, or nearly
    quick,  // short sums in floats: right to about 1e-6, and a variance below 1e-30 may be lost
};

// A normalisation needs no more than quick, provided that eps hides what it may lose.
constexpr Precision precision_for(double eps) { return eps >= 1e-20 ? Precision::quick : Precision::exact; }

// A reduction of a dense tensor, arranged for reading. Its outputs are numbered in memory order.
class Reduction {
public:
    // `sizes` lists the axes in memory order; kept and reduced axes alternate.
    Reduction(const std::vector<Index>& sizes, bool last_is_reduced, Precision precision);

    Index outputs() const { return outputs_; }
    Index count() const { return count_; }  // of the elements behind each output

    // Receives the moments of outputs [first, first + count), on any thread.
    struct Sink {
        virtual void receive(Index first, Index count, const Moments* moments) const = 0;
    };

    void run(DType dtype, const void* x, int threads, const Sink& sink) const;
    void run(DType dtype, const void* x, int threads, Moments* moments) const;

private:
    struct Axis {
        Index size, stride;
    };

    template <class T>
    void run(const T* x, int threads, const Sink& sink) const;
    template <class V, class T>
    bool measure(const T* x, Index outputs, Index begin, Index end, Moments* moments) const;
    template <class V, class T>
    bool along_runs(const T* x, Index outputs, Index begin, Index end, Moments* moments) const;
    template <class V, class T>
    bool down_columns(const T* x, Index outputs, Index begin, Index end, Moments* moments) const;

    static Index offset(const std::vector<Axis>& axes, Index position);
    Index row_offset(Index row) const;

    Precision precision_;

    // The tensor is a grid of tiles. A tile holds `width_` outputs, `run_` adjacent elements apiece, and each output
    // goes on for `steps_.size` steps. Further axes, innermost first, are in `kept_` and `reduced_`.
    Index width_ = 1, run_ = 1;
    Axis steps_{1, 0};
    std::vector<Axis> kept_, reduced_;
    Index outputs_ = 1, count_ = 1;

    // Short runs are read as columns, with neighbouring outputs in one vector.
    bool by_columns_;
    // A task takes `block_` outputs and one of `parts_` parts of their elements.
    Index block_, part_, parts_;
};

}  // namespace normopt
