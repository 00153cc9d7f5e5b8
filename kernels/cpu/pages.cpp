#include "pages.h"

#include <sys/mman.h>

#include <algorithm>
#include <cstdlib>
#include <new>

namespace normopt {
namespace {

constexpr Index kLine = 64, kHugePage = 2 << 20, kSlab = 4 * kHugePage;
constexpr Index kPage = 64 << 10;  // a multiple of every system's

Index whole(Index bytes, Index unit) { return (std::max<Index>(bytes, 1) + unit - 1) / unit * unit; }

}  // namespace

Pages::Pages(Index bytes) : bytes_(bytes) {
    void* start;
    if (kSanitized) {
        if (posix_memalign(&start, kLine, bytes)) throw std::bad_alloc();
        data_ = static_cast<std::uint8_t*>(start);
        return;
    }
    const Index size = whole(bytes, kPage), slack = size < kHugePage ? 0 : kHugePage;
    start = mmap(nullptr, size + slack, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (start == MAP_FAILED) throw std::bad_alloc();
    const Index before = slack ? -std::uintptr_t(start) % kHugePage : 0;
    data_ = static_cast<std::uint8_t*>(start) + before;
    if (!slack) return;
    if (before) munmap(start, before);
    munmap(data_ + size, slack - before);
#ifdef MADV_HUGEPAGE
    madvise(data_, size, MADV_HUGEPAGE);
#endif
}

Pages::~Pages() { kSanitized ? std::free(data_) : void(munmap(data_, whole(bytes_, kPage))); }

std::shared_ptr<std::uint8_t> allocate_weights(Index bytes) {
    if (kSanitized || bytes > kSlab / 2) {
        const auto own = std::make_shared<Pages>(bytes);
        return {own, own->data()};
    }
    // One for each thread, so that there is no lock for a fork to copy.
    thread_local std::weak_ptr<Pages> open;
    thread_local Index used;
    std::shared_ptr<Pages> slab = open.lock();
    if (!slab || used + bytes > kSlab) open = slab = std::make_shared<Pages>(kSlab), used = 0;
    std::uint8_t* const start = slab->data() + used;
    used += whole(bytes, kLine);
    return {slab, start};
}

}  // namespace normopt
