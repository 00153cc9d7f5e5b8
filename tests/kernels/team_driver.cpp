// Drives the kernels' threads and pool without Python, for test_team.py. It also builds with -fsanitize=thread.
#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <cfenv>
#include <cstdio>
#include <cstdlib>
#include <stdexcept>
#include <string>
#include <thread>
#include <vector>

#include "buffer.h"
#include "host.h"
#include "team.h"

using namespace normopt;

namespace {

void require(bool holds, const char* what) {
    if (!holds) std::fprintf(stderr, "%s\n", what), _exit(1);
}

template <class Body>
void share(Index count, int threads, const Body& body) {
    const auto run = [](const void* body, Index begin, Index end) { (*static_cast<const Body*>(body))(begin, end); };
    if (!share_loop({run, &body, count}, kParallelElements, threads)) body(0, count);
}

// Each item is done once, sees the loop before, and rounds as the caller does. Exceptions reach the caller.
void call(unsigned seed) {
    const int threads = 1 + seed % 9, count = 1 + seed % 37, rounding = seed % 2 ? FE_UPWARD : FE_TONEAREST;
    std::vector<int> done(count);
    std::fesetround(rounding);
    run_with_team(threads, [&] {
        for (int round = 0; round < 20; ++round) {
            bool caught = false;
            try {
                share(count, threads, [&](Index begin, Index end) {
                    const Buffer scratch(10000);
                    volatile float& one = scratch.data()[0] = 1;
                    require((one + 1e-10f > 1) == (rounding == FE_UPWARD), "a share rounds in another way");
                    if ((seed + round + begin) % 7 == 0) std::this_thread::yield();
                    for (Index i = begin; i < end; ++i) require(done[i]++ == round, "an item was missed or repeated");
                    if (round == 5 && end == count) throw std::runtime_error("declined");
                });
            } catch (const std::runtime_error&) {
                caught = true;
            }
            require(caught == (round == 5), "an exception was lost or repeated");
        }
    });
    for (const int times : done) require(times == 20, "a call returned early");
}

// Ends only if `threads` threads really work at once.
void meet(int threads) {
    std::atomic<int> present{0};
    share(threads, threads, [&](Index, Index) {
        for (++present; present < threads;) std::this_thread::yield();
    });
}

}  // namespace

int main(int, char** arguments) {
    alarm(200);
    const std::string task = arguments[1];
    if (task == "quota") return std::printf("%d\n", quota_cores(arguments[2])) < 0;

    meet(usable_cores());
    std::atomic<bool> stop{false};
    std::vector<std::thread> callers;
    for (unsigned caller = 0; caller < 2; ++caller) {
        callers.emplace_back([&, caller] {
            for (unsigned seed = caller; !stop; seed += 3) {
                call(seed);
                if (seed % 16 == 0) usleep(3000);  // lets the helpers fall asleep
            }
        });
    }
    for (unsigned seed = 0; seed < (task == "fork" ? 30 : 300); ++seed) {
        call(seed);
        if (seed % 10 == 0) release_memory();
        if (task != "fork") continue;
        if (fork() == 0) alarm(60), meet(usable_cores()), call(seed), _exit(0);
        int status;
        require(wait(&status) > 0 && status == 0, "a child hung or failed");
    }
    stop = true;
    for (std::thread& caller : callers) caller.join();
    meet(usable_cores());
}
