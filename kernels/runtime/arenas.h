// The memory in which a program's calls keep what lies between their steps.
#pragma once

#include <atomic>

#include "cpu/pages.h"

namespace normopt::runtime {

// Keeps an idle arena for each thread that has called at once. It has no lock, which a fork could leave held.
class Arenas {
public:
    struct GiveBack {
        Arenas* owner;
        void operator()(Pages* arena) const;
    };
    using Lease = std::unique_ptr<Pages, GiveBack>;

    Arenas() = default;
    Arenas(const Arenas&) = delete;
    ~Arenas() { release(); }

    Lease take(Index bytes);
    // Frees the idle ones.
    void release();

private:
    std::atomic<Pages*> idle_[256] = {};
    std::atomic<Index> largest_{0}, small_calls_{0};  // the latter in a row
};

}  // namespace normopt::runtime
