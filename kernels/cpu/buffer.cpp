#include "buffer.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <cstdlib>
#include <new>
#include <thread>
#include <vector>

#include "fork_safe.h"
#include "host.h"

namespace normopt {
namespace {

#ifdef __SANITIZE_ADDRESS__
constexpr std::size_t kLeastKept = -1;  // a reused block would hide an overrun
#else
constexpr std::size_t kLeastKept = 32 << 10;
#endif
constexpr std::size_t kMostKept = 1 << 30, kLine = 64, kHugePage = 2 << 20;

// From this many idle bytes on, a thread sweeps the pool: it frees the blocks that have been idle since its last sweep.
constexpr std::size_t kWorthSweeping = 16 << 20;
constexpr std::chrono::seconds kBetweenSweeps{5};

struct Block {
    float* data;
    std::size_t bytes;
    bool stale = false;
};

float* fresh(std::size_t bytes) {
    void* data;
    if (posix_memalign(&data, bytes < kHugePage ? kLine : kHugePage, std::max<std::size_t>(bytes, 1))) {
        throw std::bad_alloc();
    }
#ifdef MADV_HUGEPAGE
    if (bytes >= kHugePage) madvise(data, bytes / kHugePage * kHugePage, MADV_HUGEPAGE);
#endif
    return static_cast<float*>(data);
}

// free() alone may leave the pages with the process, in the middle of its heap.
void discard(Block block) {
    const std::uintptr_t page = sysconf(_SC_PAGESIZE), start = std::uintptr_t(block.data);
    const std::uintptr_t first = (start + page - 1) / page * page, end = (start + block.bytes) / page * page;
    if (first < end) madvise(reinterpret_cast<void*>(first), end - first, MADV_DONTNEED);
    std::free(block.data);
}

class Pool {
public:
    // The block that came back last, of those that waste at most half: it is the likeliest to be in a cache.
    Block take(std::size_t bytes) {
        const std::lock_guard lock(fork_safe_mutex);
        // Room for every block, so that giving one back cannot fail.
        if (const std::size_t blocks = idle_.size() + used_blocks_ + 1; idle_.capacity() < blocks) {
            idle_.reserve(2 * blocks);
        }
        const auto found = std::find_if(idle_.rbegin(), idle_.rend(),
                                        [=](Block block) { return block.bytes >= bytes && block.bytes / 2 <= bytes; });
        const Block block = found == idle_.rend() ? Block{fresh(bytes), bytes} : *found;
        if (found != idle_.rend()) {
            idle_bytes_ -= block.bytes;
            idle_.erase(std::next(found).base());
        }
        ++used_blocks_;
        used_bytes_ += block.bytes;
        peak_bytes_ = std::max(peak_bytes_, used_bytes_);
        return block;
    }

    void give_back(Block block) {
        std::unique_lock lock(fork_safe_mutex);
        --used_blocks_;
        used_bytes_ -= block.bytes;
        idle_bytes_ += block.bytes;
        idle_.push_back(block);
        if (!sweeping_ && idle_bytes_ >= kWorthSweeping) {
            sweeping_ = start_thread("normopt-memory", [this] { sweep(); });
        }
        discard_while(lock, [&] { return idle_bytes_ > std::min(kMostKept, 3 * peak_bytes_); });
    }

    void release() {
        std::unique_lock lock(fork_safe_mutex);
        for (Block& block : idle_) block.stale = true;
        discard_while(lock, [&] { return idle_.front().stale; });
        peak_bytes_ = used_bytes_;
    }

    // In a fork's child, which has no sweeper, and would have to copy each idle page before it wrote to it.
    void start_anew() {
        sweeping_ = false;
        release();
    }

private:
    // Oldest first. Returning pages takes long, so other threads have the lock meanwhile.
    template <class Condition>
    void discard_while(std::unique_lock<std::mutex>& lock, Condition holds) {
        while (!idle_.empty() && holds()) {
            const Block oldest = idle_.front();
            idle_.erase(idle_.begin());
            idle_bytes_ -= oldest.bytes;
            lock.unlock();
            discard(oldest);
            lock.lock();
        }
    }

    void sweep() {
        std::unique_lock lock(fork_safe_mutex);
        while (!idle_.empty()) {
            for (Block& block : idle_) block.stale = true;
            lock.unlock();
            std::this_thread::sleep_for(kBetweenSweeps);
            lock.lock();
            discard_while(lock, [&] { return idle_.front().stale; });
        }
        peak_bytes_ = used_bytes_;
        sweeping_ = false;
    }

    std::vector<Block> idle_;
    std::size_t idle_bytes_ = 0, used_bytes_ = 0, peak_bytes_ = 0, used_blocks_ = 0;
    bool sweeping_ = false;
};

Pool& pool = *new Pool;  // never destroyed: tensors may be freed while the process exits
[[maybe_unused]] const int starts_anew_in_child = pthread_atfork(nullptr, nullptr, [] { pool.start_anew(); });

}  // namespace

Buffer::Buffer(Index count) : bytes_(count * sizeof(float)) {
    const Block block = bytes_ < kLeastKept ? Block{fresh(bytes_), bytes_} : pool.take(bytes_);
    data_ = block.data;
    bytes_ = block.bytes;
}

Buffer::~Buffer() { bytes_ < kLeastKept ? std::free(data_) : pool.give_back({data_, bytes_}); }

void release_memory() { pool.release(); }

}  // namespace normopt
