// Sharing work among torch's OpenMP threads.
// No kernel lets the number of threads decide the order of a sum, so results are the same for any number.
#pragma once

#include <exception>

#ifdef _OPENMP
#include <omp.h>
#endif

#include "elements.h"
#include "team.h"

namespace normopt {

// Below this many elements, waking other threads costs more than it saves. A team's are awake.
constexpr Index kParallelElements = 32768, kTeamElements = 4096;

// Calls body(begin, end) on ranges that cover [0, count). `elements` is the size of the whole job.
template <class Body>
void parallel_for(Index count, [[maybe_unused]] Index elements, [[maybe_unused]] int threads, const Body& body) {
#ifdef _OPENMP
    Team* const team = threads > 1 ? Team::current : nullptr;
    if (threads > 1 && count > 1 && elements >= (team ? kTeamElements : kParallelElements)) {
        std::exception_ptr failure;
        const auto job = [&, count](Index member, Index size) {
            const Index begin = count * member / size, end = count * (member + 1) / size;
            try {
                if (begin < end) body(begin, end);
            } catch (...) {
#pragma omp critical
                failure = std::current_exception();
            }
        };
        if (team) {
            team->share(job);
        } else {
            // Always all threads: libgomp ends and restarts them when their number changes.
#pragma omp parallel num_threads(threads)
            job(omp_get_thread_num(), omp_get_num_threads());
        }
        if (failure) std::rethrow_exception(failure);
        return;
    }
#endif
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
