// Lays blocks out in one arena, where those that are never alive together share memory.
#pragma once

#include <vector>

#include "cpu/kernels.h"

namespace normopt::runtime {

struct Block {
    Index bytes, first, last;  // alive from the step `first` to the step `last`
    Index offset = 0;
};

// Fills in the offsets, and returns the arena's size.
Index place(std::vector<Block>& blocks, Index steps);

}  // namespace normopt::runtime
