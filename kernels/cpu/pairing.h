// Winograd's inner product, for processors whose adders work beside their multipliers:
//
//   a0 b0 + a1 b1 = (a0 + b1) (a1 + b0) - a0 a1 - b0 b1
//
// The last two terms belong to a row alone and to a column alone, so two steps of depth cost one multiply-add and two
// additions. Each third step is a plain one, which keeps both kinds of unit busy.
//
// The sums of an input and a weight are accurate only if the two are alike in size. So the weights are scaled to be
// about 1 in every row and column, and each row of the input is scaled to match; always by powers of two. Rounding is
// then relative to the size of a pixel's outputs together, and no pixel affects another.
#pragma once

#include <memory>
#include <vector>

#include "aligned_floats.h"
#include "buffer.h"
#include "windows.h"

namespace normopt {

// A tile has two vectors of columns. Its operands are laid out in blocks of this depth: a block of the input has each
// row in turn, and one of a panel each two vectors in turn.
constexpr int kPairedRows = kRegisters >= 32 ? 10 : 4;
constexpr Index kPairedBlock = 48;

struct Pairing {
    Pairing(Index depth, Index columns) : input_scales(depth), column_offsets(columns), column_scales(columns) {}

    AlignedFloats input_scales, column_offsets, column_scales;
};

// Scales packed weights in place; or leaves them and returns null, if pairing would not be faster here, or not safe.
// NORMOPT_PAIRING=1 or 0 stands for the processor's answer.
std::shared_ptr<Pairing> pair_up(const ConvShape& shape, float* packed);

// A thread's scaled copies of some tiles of the input.
class PairedRows {
public:
    PairedRows(const Conv& conv, Index slots);

    // Turns to the tile of `count` results from `first` on, which is copied unless the slot has it already. Returns
    // where a copy found its last tap, or null.
    const float* aim(Product& product, Windows& windows, Index first, Index count, Index slot);

    // As `multiply`, for the panels from this column on. A slice of the depth starts with a block.
    void multiply(Product& product, Index column) const;

    // What turns a tile's sums into its products.
    struct Terms {
        float offsets[kPairedRows], scales[kPairedRows];
        bool paired;  // if not, it is multiplied plainly, and only the scales apply
    };

private:
    struct Slot {
        Index first = -1, rows;
        float* values;
        Terms terms;
    };

    template <int rows>
    bool copy(const Product& from, Index first_row, Slot& slot) const;

    const Pairing& pairing_;
    const Index depth_, pitch_;
    const Buffer values_, scaled_;
    std::vector<Slot> slots_;
    const Slot* current_ = nullptr;
};

}  // namespace normopt
