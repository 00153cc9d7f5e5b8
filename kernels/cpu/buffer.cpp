#include "buffer.h"

#include <sys/mman.h>

#include <algorithm>
#include <cstdlib>
#include <mutex>
#include <new>
#include <vector>

namespace normopt {
namespace {

#ifdef __SANITIZE_ADDRESS__
constexpr std::size_t kLeastKept = -1;  // a reused block would hide an overrun
#else
constexpr std::size_t kLeastKept = 32 << 10;
#endif
constexpr std::size_t kMostKept = 1 << 30, kLine = 64, kHugePage = 2 << 20;

struct Block {
    float* data;
    std::size_t bytes;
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

class Pool {
public:
    // The block that came back last, of those that waste at most half: it is the likeliest to be in a cache.
    Block take(std::size_t bytes) {
        const std::lock_guard lock(mutex_);
        const auto found = std::find_if(idle_.rbegin(), idle_.rend(),
                                        [=](Block block) { return block.bytes >= bytes && block.bytes / 2 <= bytes; });
        const Block block = found == idle_.rend() ? Block{fresh(bytes), bytes} : *found;
        if (found != idle_.rend()) {
            idle_bytes_ -= block.bytes;
            idle_.erase(std::next(found).base());
        }
        used_bytes_ += block.bytes;
        peak_bytes_ = std::max(peak_bytes_, used_bytes_);
        return block;
    }

    void give_back(Block block) {
        const std::lock_guard lock(mutex_);
        used_bytes_ -= block.bytes;
        idle_bytes_ += block.bytes;
        idle_.push_back(block);
        shrink_to(std::min(kMostKept, 3 * peak_bytes_));
    }

    void release() {
        const std::lock_guard lock(mutex_);
        shrink_to(0);
        peak_bytes_ = used_bytes_;
    }

private:
    void shrink_to(std::size_t bytes) {
        auto oldest = idle_.begin();
        for (; idle_bytes_ > bytes; ++oldest) {
            idle_bytes_ -= oldest->bytes;
            std::free(oldest->data);
        }
        idle_.erase(idle_.begin(), oldest);
    }

    std::mutex mutex_;
    std::vector<Block> idle_;
    std::size_t idle_bytes_ = 0, used_bytes_ = 0, peak_bytes_ = 0;
};

Pool& pool = *new Pool;  // never destroyed: tensors may be freed while the process exits

}  // namespace

Buffer::Buffer(Index count) : bytes_(count * sizeof(float)) {
    const Block block = bytes_ < kLeastKept ? Block{fresh(bytes_), bytes_} : pool.take(bytes_);
    data_ = block.data;
    bytes_ = block.bytes;
}

Buffer::~Buffer() { bytes_ < kLeastKept ? std::free(data_) : pool.give_back({data_, bytes_}); }

void release_memory() { pool.release(); }

}  // namespace normopt
