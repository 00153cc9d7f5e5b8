// Threads that stay together for a whole program, so that each of its kernels need not wake them.
#pragma once

#include <atomic>
#include <functional>
#include <thread>

#include "kernels.h"

namespace normopt {

class Team {
public:
    // Set on the thread that leads a program, between its jobs.
    static inline thread_local Team* current = nullptr;

    // Calls job(member, size) on every member, and returns when all are done. The job must not throw.
    template <class Job>
    void share(const Job& job) {
        job_ = &job;
        call_ = [](const void* job, Index member, Index size) { (*static_cast<const Job*>(job))(member, size); };
        const Index round = round_.load(std::memory_order_relaxed) + 1;
        current = nullptr;
        round_.store(round, std::memory_order_release);
        job(0, size);
        wait_until([&] { return done_.load(std::memory_order_acquire) == round * (size - 1); });
        current = this;
    }

    // What the other members do, until they are dismissed.
    void serve(Index member) {
        for (Index round = 1;; ++round) {
            wait_until([&] { return round_.load(std::memory_order_acquire) == round; });
            if (!call_) return;
            call_(job_, member, size);
            done_.fetch_add(1, std::memory_order_release);
        }
    }

    void dismiss() {
        call_ = nullptr;
        round_.fetch_add(1, std::memory_order_release);
    }

    Index size = 1;

private:
    // Yields after some microseconds, as the awaited thread may need this very core.
    template <class Condition>
    static void wait_until(Condition holds) {
        for (int spins = 0; !holds();) {
            if (spins == 1000) {
                std::this_thread::yield();
                continue;
            }
            ++spins;
#if defined(__x86_64__)
            __builtin_ia32_pause();
#endif
        }
    }

    const void* job_ = nullptr;
    void (*call_)(const void*, Index, Index) = nullptr;
    std::atomic<Index> round_{0};
    alignas(64) std::atomic<Index> done_{0};
};

// Runs `body` on this thread, while up to `threads - 1` others stand by for its kernels. Rethrows what it throws.
void run_with_team(int threads, const std::function<void()>& body);

// How many cores this process may use.
int usable_cores();

}  // namespace normopt
