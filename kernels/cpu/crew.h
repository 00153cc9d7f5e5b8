// How a leader and its helpers share loops, whoever owns the helpers' threads.
//
// A loop is cut into one share for each member. Each claims its own, and so finds its data in its cache from one loop
// to the next. Whoever is done claims those that nobody has begun, so a helper that is asleep, has lost its core or
// never comes holds nobody up.
#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <exception>
#include <mutex>

#include "team.h"

namespace normopt {

class Crew {
public:
    static constexpr int kMostMembers = 256;

    // For the leader, who is member 0. Runs the loop in `shares` parts, and rethrows what one of them throws.
    void lead(const Loop& loop, int shares);
    // Whether more loops are about to come, which helpers then stay awake for.
    void expect_loops(bool expected) { expected_.store(expected, std::memory_order_relaxed); }
    // Makes `serve` return, for members below `size`, until `reopen`.
    void dismiss(int size);
    void reopen() { dismissed_.store(false); }

    // For a helper.
    void serve(int member);

private:
    // One word, so that a helper that comes late cannot mix up two rounds. Later rounds are greater.
    struct Round {
        static constexpr std::uint64_t kShortHanded = 1 << 15;

        int shares() const { return word % kShortHanded; }
        // Whether a helper missed the round before. Only then is it worth the others' while to look for shares.
        bool short_handed() const { return word & kShortHanded; }
        Round next(int shares, bool short_handed) const {
            return {((word >> 16) + 1) << 16 | short_handed * kShortHanded | shares};
        }

        std::uint64_t word;
    };

    // Where one thread sleeps.
    class alignas(64) Bed {
    public:
        template <class Condition>
        void sleep_until(Condition holds);
        void wake();

    private:
        std::atomic<bool> asleep_{false};
        std::mutex mutex_;
        std::condition_variable woken_;
    };

    struct Member {
        alignas(64) std::atomic<std::uint64_t> claimed{0};  // the last round in which its share was taken
        Bed bed;
    };

    bool claim(int share, Round round);
    void run(int share, Round round);
    void help(int share, Round round);
    void take_over(int member, Round round);

    // What the leader writes, in one line of the cache.
    alignas(64) std::atomic<std::uint64_t> round_{0};
    Loop loop_{};
    std::uint64_t float_mode_ = 0, due_ = 0;
    std::atomic<bool> expected_{false}, dismissed_{false};

    // What the helpers write. It counts all shares but the leader's own, over all rounds.
    alignas(64) std::atomic<std::uint64_t> done_{0};

    alignas(64) std::atomic<bool> failed_{false}, helped_out_{false};
    std::exception_ptr failure_;

    Member members_[kMostMembers];
};

}  // namespace normopt
