#include "team.h"

#include "parallel.h"

namespace normopt {

void run_with_team([[maybe_unused]] int threads, const std::function<void()>& body) {
#ifdef _OPENMP
    if (threads > 1) {
        Team team;
        std::exception_ptr failure;
#pragma omp parallel num_threads(threads)
        if (const int member = omp_get_thread_num()) {
            team.serve(member);
        } else {
            team.size = omp_get_num_threads();
            Team::current = &team;
            try {
                body();
            } catch (...) {
                failure = std::current_exception();
            }
            Team::current = nullptr;
            team.dismiss();
        }
        if (failure) std::rethrow_exception(failure);
        return;
    }
#endif
    body();
}

int usable_cores() { return std::max(1u, std::thread::hardware_concurrency()); }

}  // namespace normopt
