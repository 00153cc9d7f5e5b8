// Compares each box with a vector of the kept ones at a time, and stops at the first that suppresses it.
#include <cmath>

#include "boxes.h"
#include "elements.h"

namespace normopt {

Index nms(const float* boxes, Index* order, Index count, double threshold) {
    // A float is above the threshold just if it is above the largest float that is not.
    const float nearest = float(threshold), most = nearest > threshold ? std::nextafter(nearest, -INFINITY) : nearest;
    struct Kept {
        Floats x1, y1, x2, y2, area = broadcast(NAN);  // so a lane that is still free suppresses nothing
    };
    std::vector<Kept> kept(ceil_div(count, kLanes));
    Index found = 0;
    for (Index i = 0; i < count; ++i) {
        const float* box = boxes + 4 * order[i];
        const Floats x1 = broadcast(box[0]), y1 = broadcast(box[1]), x2 = broadcast(box[2]), y2 = broadcast(box[3]);
        // Products are settled, as a fused one would round another way, and so move a box across the threshold.
        const Floats area = settled((x2 - x1) * (y2 - y1)), zero{};
        bool stays = true;
        for (Index at = 0; stays && at * kLanes < found; ++at) {
            const Kept& other = kept[at];
            const Floats width = at_most(other.x2, x2) - at_least(other.x1, x1);
            const Floats height = at_most(other.y2, y2) - at_least(other.y1, y1);
            const Floats shared = settled(at_least(zero, width) * at_least(zero, height));
            stays = largest(shared / (other.area + area - shared) > most ? broadcast(1) : zero) == 0;
        }
        if (!stays) continue;
        Kept& own = kept[found / kLanes];
        const int lane = found % kLanes;
        own.x1[lane] = box[0], own.y1[lane] = box[1], own.x2[lane] = box[2], own.y2[lane] = box[3];
        own.area[lane] = area[0];
        order[found++] = order[i];
    }
    return found;
}

}  // namespace normopt
