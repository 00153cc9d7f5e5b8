#include "buffer.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <cstdlib>
#include <list>
#include <new>
#include <thread>
#include <vector>

#include "fork_safe.h"
#include "host.h"
#include "pages.h"
#include "simd.h"

namespace normopt {
namespace {

constexpr Index kLeastKept = kSanitized ? INT64_MAX : 32 << 10;  // a reused block would hide an overrun
constexpr Index kLine = 64, kGrain = 4096, kLeastSegment = 32 << 20, kMostGrowth = 1 << 30;

// From this many idle bytes on, a thread sweeps the pool: it frees what has been idle since its last sweep.
constexpr Index kWorthSweeping = 16 << 20;
constexpr std::chrono::seconds kBetweenSweeps{5};

struct Range {
    Index begin, end;
};

// Blocks are cut from the lowest gap that holds them, and gaps join again. So the pages that have been written are
// little more than the most that was in use at once, whatever the sizes; and the idle ones are at the top.
class Segment {
public:
    explicit Segment(Index bytes) : pages(bytes), gaps{{0, bytes}} {}

    // The block is at either end of that gap.
    void take(std::size_t index, Range block) {
        if (gaps.capacity() < blocks + 3) gaps.reserve(2 * blocks + 3);  // so that giving it back cannot fail
        ++blocks;
        Range& gap = gaps[index];
        gap = block.begin == gap.begin ? Range{block.end, gap.end} : Range{gap.begin, block.begin};
        if (gap.begin == gap.end) gaps.erase(gaps.begin() + index);
    }

    void give_back(Range block) {
        --blocks;
        auto next = std::find_if(gaps.begin(), gaps.end(), [=](Range gap) { return gap.begin >= block.end; });
        if (next != gaps.end() && next->begin == block.end) block.end = next->end, next = gaps.erase(next);
        if (next != gaps.begin() && next[-1].end == block.begin) {
            next[-1].end = block.end;
        } else {
            gaps.insert(next, block);
        }
    }

    const Pages pages;
    std::vector<Range> gaps;
    std::size_t blocks = 0;
    Index written = 0, recent = 0;  // the end of the pages that are held, and of the blocks since the last sweep
};

class Pool {
public:
    void* take(Index bytes) {
        const std::lock_guard lock(fork_safe_mutex);
        Index reserved = 0;
        for (auto segment = segments_.begin();; reserved += segment++->pages.bytes()) {
            if (segment == segments_.end()) {
                segment = segments_.emplace(segment, std::max(bytes, std::clamp(reserved, kLeastSegment, kMostGrowth)));
            }
            for (std::size_t i = 0; i < segment->gaps.size(); ++i) {
                const Range block{segment->gaps[i].begin, segment->gaps[i].begin + bytes};
                if (block.end > segment->gaps[i].end) continue;
                segment->take(i, block);
                segment->written = std::max(segment->written, block.end);
                used_ += bytes;
                return segment->pages.data() + block.begin;
            }
        }
    }

    void give_back(void* data, Index bytes) {
        const std::lock_guard lock(fork_safe_mutex);
        Index written = 0;
        for (Segment& segment : segments_) {
            written += segment.written;
            const std::uintptr_t begin = std::uintptr_t(data) - std::uintptr_t(segment.pages.data());
            if (begin >= std::uintptr_t(segment.pages.bytes())) continue;
            segment.give_back({Index(begin), Index(begin) + bytes});
            segment.recent = std::max<Index>(segment.recent, begin + bytes);
        }
        used_ -= bytes;
        if (!sweeping_ && written - used_ >= kWorthSweeping) {
            sweeping_ = start_thread("normopt-memory", [this] { sweep(); });
        }
    }

    void release() {
        std::unique_lock lock(fork_safe_mutex);
        for (Segment& segment : segments_) segment.recent = 0;
        discard_idle(lock);
    }

    // In a fork's child, which has no sweeper, and would have to copy each idle page before it wrote to it.
    void start_anew() {
        sweeping_ = false;
        release();
    }

private:
    // Gives the system the gaps above each segment's recent blocks. That takes long, so other threads have the lock
    // meanwhile, and the gap counts as a block.
    void discard_idle(std::unique_lock<std::mutex>& lock) {
        static const Index page = sysconf(_SC_PAGESIZE);
        for (Segment& segment : segments_) {
            for (Index done = segment.recent; done < segment.written;) {
                const auto gap =
                    std::find_if(segment.gaps.begin(), segment.gaps.end(), [=](Range gap) { return gap.end > done; });
                if (gap == segment.gaps.end()) break;
                const Range idle{std::max(gap->begin, done), done = gap->end};
                try {
                    segment.take(gap - segment.gaps.begin(), idle);
                } catch (const std::bad_alloc&) {  // the sweeper and a fork's child have no caller to tell
                    break;
                }
                if (idle.end == segment.pages.bytes()) segment.written = std::min(segment.written, idle.begin);
                lock.unlock();
                const Index first = round_up(idle.begin, page), end = idle.end / page * page;
                if (first < end) madvise(segment.pages.data() + first, end - first, MADV_DONTNEED);
                lock.lock();
                segment.give_back(idle);
            }
        }
        segments_.remove_if([](const Segment& segment) { return !segment.blocks && !segment.written; });
    }

    void sweep() {
        std::unique_lock lock(fork_safe_mutex);
        do {
            for (Segment& segment : segments_) segment.recent = 0;
            lock.unlock();
            std::this_thread::sleep_for(kBetweenSweeps);
            lock.lock();
            discard_idle(lock);
        } while (std::any_of(segments_.begin(), segments_.end(), [](const Segment& s) { return s.recent; }));
        sweeping_ = false;
    }

    std::list<Segment> segments_;
    Index used_ = 0;
    bool sweeping_ = false;
};

Pool& pool = *new Pool;  // never destroyed: tensors may be freed while the process exits
[[maybe_unused]] const int starts_anew_in_child = pthread_atfork(nullptr, nullptr, [] { pool.start_anew(); });

}  // namespace

Buffer::Buffer(Index count) : bytes_(count * sizeof(float)) {
    void* data;
    if (bytes_ >= kLeastKept) {
        data = pool.take(bytes_ = round_up(bytes_, kGrain));
    } else if (posix_memalign(&data, kLine, std::max<Index>(bytes_, 1))) {
        throw std::bad_alloc();
    }
    data_ = static_cast<float*>(data);
}

Buffer::~Buffer() { bytes_ < kLeastKept ? std::free(data_) : pool.give_back(data_, bytes_); }

void release_memory() { pool.release(); }

}  // namespace normopt
