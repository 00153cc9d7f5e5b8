#include <algorithm>
#include <cmath>

#include "indexing.h"
#include "parallel.h"

namespace normopt {

void argmax_pool(const float* x, float* y, Index* places, Index batch, Index channels, const PooledAxis (&axes)[3],
                 int threads) {
    const auto &deep = axes[0], &down = axes[1], &across = axes[2];
    const Index depth = deep.spans.size(), height = down.spans.size(), width = across.spans.size();
    const Index pixels = deep.size * down.size * across.size;
    parallel_for(batch * depth * height, batch * pixels * channels, threads, [&](Index begin, Index end) {
        for (Index line = begin; line < end; ++line) {
            const float* const image = x + line / height / depth * pixels * channels;
            const auto planes = deep.spans[line / height % depth], rows = down.spans[line % height];
            for (Index pixel = 0; pixel < width; ++pixel) {
                const auto columns = across.spans[pixel];
                const Index at = (line * width + pixel) * channels;
                for_vectors(channels, [&](Index c, auto lanes) NORMOPT_INLINE_LAMBDA {
                    Floats best = broadcast(-INFINITY);
                    Ints place = Ints{} + int((planes.first * down.size + rows.first) * across.size + columns.first);
                    for (Index d = planes.first; d < planes.end; d += deep.gap) {
                        for (Index h = rows.first; h < rows.end; h += down.gap) {
                            for (Index w = columns.first; w < columns.end; w += across.gap) {
                                const Index here = (d * down.size + h) * across.size + w;
                                const Floats value = load(image + here * channels + c, lanes);
                                const Ints better = (value > best) | (value != value);
                                best = better ? value : best, place = better ? Ints{} + int(here) : place;
                            }
                        }
                    }
                    store(y + at + c, best, lanes);
                    const Index count = std::is_same_v<decltype(lanes), Full> ? kLanes : channels - c;
                    for (Index i = 0; i < count; ++i) places[at + c + i] = place[i];
                });
            }
        }
    });
}

}  // namespace normopt
