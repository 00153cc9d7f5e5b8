#include "crew.h"

#include <chrono>
#include <thread>
#include <utility>

namespace normopt {
namespace {

using namespace std::chrono_literals;

// How long a helper stays awake within a call and after one, and a leader for a share that is under way. Waking takes
// some 50 us. A leader that sleeps frees its core for a helper that has lost its own.
constexpr auto kBetweenLoops = 2000us, kBetweenCalls = 200us, kForHelper = 200us;
constexpr auto kBeforeYielding = 20us;

// Spins until the condition holds, or keep_on(time so far) is false. Returns which.
template <class Condition, class KeepOn>
bool spin_until(Condition holds, KeepOn keep_on) {
    using Clock = std::chrono::steady_clock;
    for (Clock::time_point start;;) {
        for (int spins = 0; spins < 128; ++spins) {
            if (holds()) return true;
#if defined(__x86_64__)
            __builtin_ia32_pause();
#elif defined(__aarch64__)
            asm volatile("isb");  // `yield` takes no time on a core with one thread
#endif
        }
        const Clock::time_point now = Clock::now();
        if (start == Clock::time_point{}) start = now;
        if (!keep_on(now - start)) return false;
    }
}

// Rounding, and whether denormals are flushed. Each thread has its own, which must not show in a result.
std::uint64_t float_mode() {
    std::uint64_t mode = 0;
#if defined(__x86_64__)
    mode = __builtin_ia32_stmxcsr() & ~0x3f;  // without the exception flags
#elif defined(__aarch64__)
    asm volatile("mrs %0, fpcr" : "=r"(mode));
#endif
    return mode;
}

void set_float_mode([[maybe_unused]] std::uint64_t mode) {
#if defined(__x86_64__)
    __builtin_ia32_ldmxcsr(mode);
#elif defined(__aarch64__)
    asm volatile("msr fpcr, %0" : : "r"(mode));
#endif
}

}  // namespace

// The sleeper sets its flag and then reads the condition; the waker does the reverse. All four are sequentially
// consistent, so at least one of the two sees the other.
template <class Condition>
void Crew::Bed::sleep_until(Condition holds) {
    std::unique_lock lock(mutex_);
    for (asleep_.store(true); !holds(); asleep_.store(true)) woken_.wait(lock);
    asleep_.store(false);
}

void Crew::Bed::wake() {
    if (!asleep_.load() || !asleep_.exchange(false)) return;
    mutex_.lock();  // the sleeper is now either waiting or up
    mutex_.unlock();
    woken_.notify_one();
}

// A round cannot end before its claimed shares do, so only a thread that holds one may read the loop.
bool Crew::claim(int share, Round round) {
    std::atomic<std::uint64_t>& claimed = members_[share].claimed;
    std::uint64_t last = claimed.load(std::memory_order_relaxed);
    return last < round.word && claimed.compare_exchange_strong(last, round.word, std::memory_order_relaxed);
}

void Crew::run(int share, Round round) {
    try {
        loop_.run(loop_.body, loop_.count * share / round.shares(), loop_.count * (share + 1) / round.shares());
    } catch (...) {
        if (!failed_.exchange(true)) failure_ = std::current_exception();
    }
}

void Crew::help(int share, Round round) {
    const std::uint64_t own_mode = float_mode(), mode = float_mode_, due = due_;
    if (mode != own_mode) set_float_mode(mode);
    run(share, round);
    if (mode != own_mode) set_float_mode(own_mode);
    if (done_.fetch_add(1) + 1 == due) members_[0].bed.wake();
}

void Crew::lead(const Loop& loop, int shares) {
    const bool short_handed = helped_out_.load(std::memory_order_relaxed);
    if (short_handed) helped_out_.store(false, std::memory_order_relaxed);
    const Round round = Round{round_.load(std::memory_order_relaxed)}.next(shares, short_handed);
    const std::uint64_t due = due_ + shares - 1;
    loop_ = loop, float_mode_ = float_mode(), due_ = due;
    round_.store(round.word);
    for (int member = 1; member < shares; ++member) members_[member].bed.wake();

    run(0, round);
    const auto finished = [&] { return done_.load() == due; };
    if (!finished()) {
        take_over(0, round);
        const auto keep_on = [](auto waited) { return waited < kForHelper; };
        if (!spin_until(finished, keep_on)) members_[0].bed.sleep_until(finished);
    }
    if (failed_.load(std::memory_order_relaxed)) {
        failed_.store(false);
        std::rethrow_exception(std::exchange(failure_, nullptr));
    }
}

void Crew::take_over(int member, Round round) {
    for (int i = 1; i < round.shares(); ++i) {
        const int share = (member + i) % round.shares();
        if (share == 0 || !claim(share, round)) continue;
        helped_out_.store(true, std::memory_order_relaxed);
        help(share, round);
    }
}

void Crew::dismiss(int size) {
    dismissed_.store(true);
    for (int member = 1; member < size; ++member) members_[member].bed.wake();
}

void Crew::serve(int member) {
    Round round{0};
    for (std::uint64_t served = 0;; served = round.word) {
        const auto called = [&] {
            round.word = round_.load();
            return (round.word != served && member < round.shares()) || dismissed_.load();
        };
        const auto keep_on = [&](auto waited) {
            if (waited > kBeforeYielding) std::this_thread::yield();  // the leader may need this very core
            return waited < (expected_.load(std::memory_order_relaxed) ? kBetweenLoops : kBetweenCalls);
        };
        if (!spin_until(called, keep_on)) members_[member].bed.sleep_until(called);
        if (dismissed_.load()) return;
        if (claim(member, round)) help(member, round);
        if (round.short_handed()) take_over(member, round);
        // Gets the line back from a leader that has looked at it, now and not when the next round waits for it.
        members_[member].claimed.fetch_add(0, std::memory_order_relaxed);
    }
}

}  // namespace normopt
