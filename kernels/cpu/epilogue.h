// What follows the sums of a convolution or a product: bias, activation, and a second tensor.
#pragma once

#include <functional>

#include "activations.h"

namespace normopt {

// How the second tensor enters, as `ConvShape::join` numbers it.
enum class Join : Index { add_before, add_after, multiply_after };

// Where a block of results goes. The bias and the residual may be null, and y may be the residual.
struct Epilogue {
    const float *bias, *residual;
    float* y;
    Index residual_stride, stride;
    Activation act = Activation::none;
    Join join = Join::add_before;
    const float* slope = nullptr;  // of a PReLU or a leaky ReLU, for each column; in place of `act`

    Epilogue at(Index row, Index column) const {
        Epilogue moved = *this;
        if (bias) moved.bias += column;
        if (slope) moved.slope += column;
        if (residual) moved.residual += row * residual_stride + column;
        moved.y += row * stride + column;
        return moved;
    }

    // Starts to fetch the memory that so many results will go to.
    NORMOPT_INLINE void claim(Index rows, Index columns) const {
        for (Index r = 0; r < rows; ++r) {
            for (Index c = 0; c < columns; c += 16) prefetch_to_write(y, r * stride + c);
        }
    }
};

NORMOPT_INLINE Floats leaky(Floats x, Floats slope) { return at_most(x, Floats{}) * slope + Relu::forward(x); }

// Writes one vector's columns of `rows` rows, from their sums.
template <class Function, int rows, class Lanes>
NORMOPT_INLINE void finish_column(const Epilogue& e, Floats (&sums)[rows], Index column, Lanes lanes) {
    const auto with_residual = [&](auto join) NORMOPT_INLINE_LAMBDA {
        const float* from = e.residual + column;
        NORMOPT_UNROLL for (int r = 0; r < rows; ++r) {
            if (r) from = opaque(from + e.residual_stride);
            sums[r] = join(sums[r], load(from, lanes));
        }
    };
    if (e.bias) {
        const Floats bias = load(e.bias + column, lanes);
        NORMOPT_UNROLL for (Floats& sum : sums) sum += bias;
    }
    if (e.residual && e.join == Join::add_before) with_residual(std::plus{});
    activate_all<Function>(sums);
    if (std::is_same_v<Function, Identity> && e.slope) {
        const Floats slope = load(e.slope + column, lanes);
        NORMOPT_UNROLL for (Floats& sum : sums) sum = leaky(sum, slope);
    }
    if (e.residual && e.join != Join::add_before) {
        e.join == Join::add_after ? with_residual(std::plus{}) : with_residual(std::multiplies{});
    }
    float* to = e.y + column;
    NORMOPT_UNROLL for (int r = 0; r < rows; ++r) {
        if (r) to = opaque(to + e.stride);
        store(to, sums[r], lanes);
    }
}

// `finish` for a given activation and number of rows, which is at most kFinishedRows.
constexpr Index kFinishedRows = 6;
using Finisher = void (*)(const Epilogue& epilogue, const float* sums, Index sums_stride, Index columns);
Finisher finisher_for(Activation act, Index rows);

// Writes [rows, columns] results from their sums, which may be in y if the residual is not.
void finish(const Epilogue& epilogue, const float* sums, Index sums_stride, Index rows, Index columns);

}  // namespace normopt
