// Sharing work among threads.
// No kernel lets the number of threads decide the order of a sum, so results are the same for any number.
#pragma once

#include "elements.h"
#include "team.h"

namespace normopt {

// Calls body(begin, end) on ranges that cover [0, count). `elements` is the size of the whole job. One thread may get
// several ranges, one after another, so a range must never wait for another.
template <class Body>
void parallel_for(Index count, Index elements, int threads, const Body& body) {
    if (threads > 1 && count > 1 && elements >= kTeamElements) {
        const auto run = [](const void* it, Index begin, Index end) { (*static_cast<const Body*>(it))(begin, end); };
        if (share_loop({run, &body, count}, elements, threads)) return;
    }
    body(0, count);
}

// For work that is itself parallel: calls body(begin, end, threads_inside). Gives each thread whole items where that
// keeps them all busy, because an item then stays in one core's cache; otherwise leaves the threads to the body.
template <class Body>
void parallel_outside_or_inside(Index count, Index elements, int threads, const Body& body) {
    const bool outside = count % threads == 0 || count >= 4 * threads || elements / count < kParallelElements;
    parallel_for(count, elements, outside ? threads : 1,
                 [&](Index begin, Index end) { body(begin, end, outside ? 1 : threads); });
}

}  // namespace normopt
