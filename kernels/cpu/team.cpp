#include "team.h"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdlib>
#include <new>

#include "crew.h"
#include "fork_safe.h"
#include "host.h"

namespace normopt {
namespace {

using Clock = std::chrono::steady_clock;

// A crew and the threads that it has so far. It serves one caller at a time, and is never destroyed.
struct Team {
    Crew crew;
    int size = 1;  // with the leader
    bool taken = false;
    Team* next = nullptr;
};

struct OpenMp {
    void (*parallel_start)(void (*)(void*), void*, unsigned);
    void (*parallel_end)();
    int (*max_threads)(), (*thread_num)(), (*num_procs)();
};

// Lists under fork_safe_mutex: the teams with threads of their own, and those that borrow.
Team *own_teams, *borrowing_teams;
std::atomic<const OpenMp*> openmp{nullptr};
std::atomic<Clock::time_point> borrows_again{Clock::time_point{}};
std::atomic<int> callers{0};  // with enough to do for several threads

// A child has none of its parent's threads, nor OpenMP's, and a region would wait for those forever.
[[maybe_unused]] const int forgets_in_child = pthread_atfork(nullptr, nullptr, [] {
    own_teams = borrowing_teams = nullptr;
    openmp = nullptr;
    callers = 0;
});

const int cores_asked = [] {
    const char* text = std::getenv("NORMOPT_CORES");
    return text ? std::atoi(text) : 0;
}();

// A quota can change while the process runs, but reading it takes longer than a small model does.
int recent_quota() {
    static std::atomic<int> cores{0};
    static std::atomic<std::int64_t> read_at{0};
    const std::int64_t second = Clock::now().time_since_epoch() / std::chrono::seconds(1);
    if (!cores || read_at != second) read_at = second, cores = quota_cores();
    return cores;
}

// A region starts and ends only when all its threads are there, which takes a time slice if one has lost its core. Own
// threads are not waited for, so they then serve for long enough to make such waits a small part of the time.
template <class Wait>
void wait_for_openmp(Wait wait) {
    using namespace std::chrono_literals;
    const Clock::time_point start = Clock::now();
    wait();
    const Clock::duration waited = Clock::now() - start;
    if (waited > 1ms) borrows_again = start + waited + std::min<Clock::duration>(20 * waited, 1s);
}

// The first that is free, so that later ones serve only in a crowd, and never need many threads. Null without memory.
Team* take_team(Team*& first) {
    const std::lock_guard lock(fork_safe_mutex);
    Team** team = &first;
    while (*team && (*team)->taken) team = &(*team)->next;
    if (!*team) *team = new (std::nothrow) Team;
    if (*team) (*team)->taken = true;
    return *team;
}

// A program or a lone loop, on the thread that leads it.
class Call {
public:
    static inline thread_local Call* current = nullptr;
    static inline thread_local bool inside_loop = false;

    explicit Call(int threads) : cores(usable_cores()), threads_(threads) { current = this; }
    Call(const Call&) = delete;

    ~Call() {
        current = nullptr;
        if (team_) {
            team_->crew.expect_loops(false);
            if (lender_) {
                team_->crew.dismiss(size_);
                wait_for_openmp(lender_->parallel_end);
            }
            const std::lock_guard lock(fork_safe_mutex);
            team_->taken = false;
        }
        if (counted_) --callers;
    }

    bool share(const Loop& loop, Index elements, int threads) {
        if (!counted_) {
            if ((elements_ += elements) < kParallelElements) return false;
            counted_ = true;
            gather(++callers);
        }
        // Callers that have come since get their part of the cores.
        const int fair = cores / callers.load(std::memory_order_relaxed);
        const int shares = std::min<Index>(loop.count, std::min({threads, size_, fair}));
        if (shares < 2) return false;
        struct Inside {
            Inside() { inside_loop = true; }
            ~Inside() { inside_loop = false; }
        } inside;
        team_->crew.lead(loop, shares);
        return true;
    }

    const int cores;

private:
    void gather(int crowd) {
        const int wanted = std::min({threads_, cores / crowd, Crew::kMostMembers});
        if (wanted < 2) return;
        // Only all of them: libgomp ends and restarts its threads when their number changes.
        const OpenMp* const lender = openmp;
        const bool borrows = lender && wanted == lender->max_threads() && Clock::now() >= borrows_again.load();
        if (!(team_ = take_team(borrows ? borrowing_teams : own_teams))) return;
        Crew* const crew = &team_->crew;
        crew->expect_loops(true);
        if (borrows) {
            lender_ = lender, size_ = wanted;
            crew->reopen();
            return wait_for_openmp([&] { lender->parallel_start(serve_borrowed, this, wanted); });
        }
        for (; team_->size < wanted; ++team_->size) {
            const auto serve = [crew, member = team_->size] {
                inside_loop = true;
                crew->serve(member);
            };
            if (!start_thread("normopt", serve)) break;
        }
        size_ = std::min(wanted, team_->size);
    }

    static void serve_borrowed(void* leader) {
        const Call& call = *static_cast<const Call*>(leader);
        inside_loop = true;
        call.team_->crew.serve(call.lender_->thread_num());
        inside_loop = false;
    }

    const int threads_;
    Index elements_ = 0;  // of the loops so far, until they are worth waking threads for
    bool counted_ = false;
    Team* team_ = nullptr;
    const OpenMp* lender_ = nullptr;
    int size_ = 1;
};

}  // namespace

void run_with_team(int threads, const std::function<void()>& body) {
    if (threads < 2 || Call::current) return body();
    Call call(threads);
    body();
}

bool share_loop(const Loop& loop, Index elements, int threads) {
    if (Call::inside_loop) return false;
    if (Call::current) return Call::current->share(loop, elements, threads);
    return elements >= kParallelElements && Call(threads).share(loop, elements, threads);
}

int usable_cores() {
    if (cores_asked > 0) return cores_asked;
    // Under OMP_PROC_BIND this thread is pinned to one core, and only OpenMP still knows of the others.
    const OpenMp* const lender = openmp;
    return std::min(lender ? lender->num_procs() : affinity_cores(), recent_quota());
}

int useful_threads(int threads) {
    return threads < 2 ? threads : std::min(threads, Call::current ? Call::current->cores : usable_cores());
}

void borrow_threads(void* parallel_start, void* parallel_end, void* max_threads, void* thread_num, void* num_procs) {
    using Count = int (*)();
    static const OpenMp runtime{reinterpret_cast<decltype(OpenMp::parallel_start)>(parallel_start),
                                reinterpret_cast<void (*)()>(parallel_end), reinterpret_cast<Count>(max_threads),
                                reinterpret_cast<Count>(thread_num), reinterpret_cast<Count>(num_procs)};
    openmp = &runtime;
}

}  // namespace normopt
