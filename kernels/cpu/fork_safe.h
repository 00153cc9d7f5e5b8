// A lock for what the whole process shares, such as a pool of memory.
#pragma once

#include <pthread.h>

#include <mutex>

namespace normopt {

// fork() waits for it, so a child never finds it held by a thread that is gone. Hold it briefly, and do not nest it.
// Never destroyed: other threads may still be at work while the process exits.
inline std::mutex& fork_safe_mutex = []() -> std::mutex& {
    static std::mutex* const mutex = new std::mutex;
    pthread_atfork([] { mutex->lock(); }, [] { mutex->unlock(); }, [] { mutex->unlock(); });
    return *mutex;
}();

}  // namespace normopt
