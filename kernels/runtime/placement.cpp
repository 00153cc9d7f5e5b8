// The largest block goes first, and each as low as it fits.
#include "placement.h"

#include <algorithm>

#include "sizes.h"

namespace normopt::runtime {

Index place(std::vector<Block>& blocks, Index steps) {
    // The placed blocks are listed by the periods that they are alive in, so that a new one need not meet them all.
    constexpr Index kLine = 64, kPeriods = 128;
    std::vector<const Block*> periods[kPeriods];
    const Index length = std::max<Index>(16, steps / kPeriods + 1);

    std::vector<Block*> order;
    for (Block& block : blocks) order.push_back(&block);
    std::stable_sort(order.begin(), order.end(), [](Block* a, Block* b) { return a->bytes > b->bytes; });

    Index total = 0;
    std::vector<std::pair<Index, Index>> taken;
    for (Block* block : order) {
        const Index first = block->first / length, last = block->last / length;
        taken.clear();
        for (Index period = first; period <= last; ++period) {
            for (const Block* other : periods[period]) {
                const bool seen = period > first && other->first < period * length;
                if (!seen && other->first <= block->last && block->first <= other->last) {
                    taken.emplace_back(other->offset, (other->offset + other->bytes + kLine - 1) / kLine * kLine);
                }
            }
            periods[period].push_back(block);
        }
        std::sort(taken.begin(), taken.end());
        for (const auto& [start, end] : taken) {
            if (start >= block->offset + block->bytes) break;
            block->offset = std::max(block->offset, end);
        }
        total = std::max(total, block->offset + block->bytes);
        if (total > kLargest) throw Refused("the arena is too large");
    }
    return total;
}

}  // namespace normopt::runtime
