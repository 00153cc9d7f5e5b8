// The memory in which a program's calls keep what lies between their steps.
#pragma once

#include <atomic>

#include "cpu/pages.h"

namespace normopt::runtime {

struct Arena : Pages {
    using Pages::Pages;

    std::uint64_t holder = 0;  // the binding whose kept buffers are in it, if any
};

// Keeps an idle arena for each thread that has called at once. It has no lock, which a fork could leave held.
class Arenas {
public:
    struct GiveBack {
        Arenas* owner;
        void operator()(Arena* arena) const;
    };
    using Lease = std::unique_ptr<Arena, GiveBack>;

    Arenas() = default;
    Arenas(const Arenas&) = delete;
    ~Arenas() { release(); }

    Lease take(Index bytes);
    // Frees the idle ones.
    void release();

private:
    std::atomic<Arena*> idle_[256] = {};
    std::atomic<Index> largest_{0}, small_calls_{0};  // the latter in a row
};

}  // namespace normopt::runtime
