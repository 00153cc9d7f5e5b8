#include "arenas.h"

namespace normopt::runtime {
namespace {

// After this many calls in a row that need less than a quarter of the largest arena, all are made anew.
constexpr Index kPatience = 32;

}  // namespace

Arenas::Lease Arenas::take(Index bytes) {
    if (bytes >= largest_ / 4) {
        small_calls_ = 0;
    } else if (++small_calls_ >= kPatience) {
        release();
    }
    if (bytes > largest_) largest_ = bytes;

    std::unique_ptr<Arena> arena;
    for (auto& slot : idle_) {
        if (slot.load(std::memory_order_relaxed)) arena.reset(slot.exchange(nullptr));
        if (arena) break;
    }
    if (!arena || arena->bytes() < bytes) {
        // Sizes that have changed will change again, and room that is not used costs no memory.
        const Index room = arena && !kSanitized ? bytes / 2 : 0;
        arena.reset();
        arena = std::make_unique<Arena>(bytes + room);
    }
    return Lease(arena.release(), {this});
}

void Arenas::GiveBack::operator()(Arena* arena) const {
    for (auto& slot : owner->idle_) {
        if (Arena* empty = nullptr; slot.compare_exchange_strong(empty, arena)) return;
    }
    delete arena;
}

void Arenas::release() {
    for (auto& slot : idle_) delete slot.exchange(nullptr);
    largest_ = small_calls_ = 0;
}

}  // namespace normopt::runtime
