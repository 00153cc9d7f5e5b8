// A thread's copy of the input, rounded and padded, in which the windows of neighbouring results lie kLine apart.
//
// Each result has a *position*, on a grid that is larger than the result by what the kernel reaches beyond a pixel.
// Each cache line of a window's line has a plane of its own, with an entry for each position. The kernel's rows share
// those planes, by reading them one row of positions further on; with a stride, those rows do that are a multiple of
// it apart. For AMX the kernel's columns share too, at the price of some positions in each row that are no result.
// Each frame of the kernel has its own planes.
#pragma once

#include "narrow.h"

namespace normopt {

class NarrowWindows {
public:
    explicit NarrowWindows(const NarrowConv& conv);

    Index position_of(Index pixel) const;
    // The result at each of so many positions, or -1.
    void list_pixels(Index first, Index count, Index* pixels) const;

    Index reach() const { return reach_; }  // how many positions a window reads beyond its own
    Index planes() const { return s_.kernel_frames * Index(phases_.size()) * blocks_; }
    Index staging_bytes() const;

    // Takes memory for the planes, each of `length` positions, and for staging.
    void settle(Byte* memory, Index length);
    // Where each of a pack's places lies, from a window's first byte.
    void locate(const std::int32_t* places, Index count, Index* offsets) const;
    // Fills the planes, from their start, for the windows of these positions.
    void copy(Index first, Index count) const;

    // The first byte of input that the windows from this position on read, and those before it do not.
    std::uintptr_t input_after(Index position) const;

private:
    void copy_run(Byte* to, Index image, Index row, Index column, Index count) const;
    void pad(Byte* to, Index count, Index blocks) const;

    const NarrowConv& conv_;
    ConvShape s_;
    const WindowOrder order_;
    bool shares_columns_, staged_;
    Index width_, height_, reach_, taps_, blocks_, longest_run_;
    std::vector<Index> phases_;
    Byte *memory_, *staging_;
    Index plane_bytes_;
};

}  // namespace normopt
