// The matrix product at the heart of every dense convolution: a few pixels times one panel of output channels.
#pragma once

#include <algorithm>

#include "epilogue.h"
#include "microkernels.h"

namespace normopt {

// As many sums as leave registers for the weights and the inputs of one step.
constexpr int kTileRows = kMicrokernels[row_of(kInstructionSet, "floats")].rows;
constexpr int kPanelVectors = kMicrokernels[row_of(kInstructionSet, "floats")].vectors;
constexpr int kPanelColumns = kPanelVectors * kLanes;

// A group's weights are packed as consecutive panels, each [taps, depth, width]. The width is kPanelColumns, and for
// a group's last panel what is left, rounded up to whole vectors.
struct Panel {
    Panel(const ConvShape& shape, Index index) {
        const Index outputs = shape.out_channels / shape.groups, each = ceil_div(outputs, kPanelColumns);
        const Index first = index % each * kPanelColumns;
        group = index / each;
        column = group * outputs + first;
        columns = std::min<Index>(kPanelColumns, outputs - first);
        width = round_up(columns, kLanes);
        offset = (group * round_up(outputs, kLanes) + first) * depth(shape);
    }

    static Index count(const ConvShape& shape) {
        return shape.groups * ceil_div(shape.out_channels / shape.groups, kPanelColumns);
    }
    static Index depth(const ConvShape& shape) { return shape.taps() * shape.channels / shape.groups; }

    Index group, column, columns, width, offset;
};

// Memory that will be needed next, fetched a little at a time while the arithmetic goes on.
struct Prefetcher {
    static constexpr Index kInterval = 4, kLine = 64;  // steps of depth between two fetches, of one line or two

    Prefetcher() = default;
    // Spreads `floats` over products whose depths add up to `steps`.
    Prefetcher(const float* start, Index floats, Index steps)
        : address(std::uintptr_t(start)), stride(std::min(2 * kLine, ceil_div(floats * 4 * kInterval, steps))) {}

    NORMOPT_INLINE void fetch() {
        if (!stride) return;
        __builtin_prefetch(reinterpret_cast<const void*>(address), 0, 2);
        if (stride > kLine) __builtin_prefetch(reinterpret_cast<const void*>(address + kLine), 0, 2);
        address += stride;
    }

    std::uintptr_t address = 0, stride = 0;
};

// Several products in one call, each this many floats on from the one before.
struct Repeat {
    Index count = 1, rows = 0, weights = 0, bias = 0, residual = 0, y = 0;
};

// The rows times the weights, through the epilogue. The columns may span several panels that follow on each other.
struct Product {
    // [taps, kTileRows] pointers, each to `depth` values from `offset` on. A tap whose first is null is all zeros.
    const float* const* rows;
    Index taps, offset, depth;
    const float* weights;
    Epilogue out;
    Index columns;
    Prefetcher ahead{};
    const float* start = nullptr;  // if given, the [rows, kPanelColumns] sums of one panel's earlier depth
    Repeat repeat{};               // `start` moves on by as many rows as there are
};

void multiply(Product& product, Index rows);

// Rows cut into as few tiles as can be, of even height: one of a row or two would wait on its own additions.
struct Tiling {
    explicit Tiling(Index rows, Index most = kTileRows)
        : count(ceil_div(rows, most)), height(rows / count), taller(rows % count) {}

    Index first(Index tile) const { return tile * height + std::min(tile, taller); }
    // How many tiles from this one on have its height.
    Index alike(Index tile) const { return (tile < taller ? taller : count) - tile; }

    Index count, height, taller;
};

// The part of a [rows, panels] grid of work that one thread does.
struct Share {
    Index first_row, end_row, first_panel, end_panel;
};

// One rectangle per thread, cut in the way that makes cost(rows, panels) of the largest the least.
struct Partition {
    Partition() = default;
    template <class Cost>
    Partition(Index rows, Index panels, Index threads, Cost cost) : down(threads) {
        const auto cost_of = [&](Index parts) {
            return cost(ceil_div(rows, parts), ceil_div(panels, threads / parts));
        };
        for (Index parts = threads - 1; parts > 0; --parts) {
            if (cost_of(parts) < cost_of(down)) down = parts;
        }
        across = threads / down;
    }

    Share share(Index rows, Index panels, Index index) const {
        const Index i = index / across, j = index % across;
        if (i >= down) return {};
        return {rows * i / down, rows * (i + 1) / down, panels * j / across, panels * (j + 1) / across};
    }

    Index down = 1, across = 1;
};

}  // namespace normopt
