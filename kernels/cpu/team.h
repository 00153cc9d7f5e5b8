// The threads that a call runs on: the kernels' own, or those of torch's OpenMP runtime.
#pragma once

#include <functional>

#include "kernels.h"

namespace normopt {

// Runs `body` on this thread, while up to `threads - 1` others stand by for its kernels. They are not woken until
// there is enough to do. Rethrows what `body` throws.
void run_with_team(int threads, const std::function<void()>& body);

// How many cores this process may use, by its affinity and its cgroup quota; or NORMOPT_CORES, if that is set.
int usable_cores();

// `threads`, or as many as there are cores for. For a kernel whose work grows with the number of parts.
int useful_threads(int threads);

// From now until a fork, a call that asks for as many threads as that OpenMP runtime has runs on those. Takes the
// addresses of its GOMP_parallel_start, GOMP_parallel_end, omp_get_max_threads, _thread_num and _num_procs.
void borrow_threads(void* parallel_start, void* parallel_end, void* max_threads, void* thread_num, void* num_procs);

// What parallel.h hands over: run(body, begin, end) does a part of [0, count).
struct Loop {
    void (*run)(const void* body, Index begin, Index end);
    const void* body;
    Index count;
};

// Below this many elements, waking other threads costs more than it saves; and below that many, even if they are awake.
constexpr Index kParallelElements = 32768, kTeamElements = 4096;

// Runs the whole loop on several threads; or returns false, if the caller had better run it alone.
bool share_loop(const Loop& loop, Index elements, int threads);

}  // namespace normopt
