#include "binding.h"

#include <algorithm>
#include <chrono>
#include <cstring>
#include <utility>

#include "cpu/team.h"
#include "placement.h"

namespace normopt::runtime {
namespace {

std::atomic<std::uint64_t> bindings_made{0};

}  // namespace

Binding::Binding(std::shared_ptr<const Program> program, const std::vector<Index>& axes, bool separate)
    : program_(std::move(program)), serial_(++bindings_made) {
    bound_.sizes = program_->sizes.evaluate(axes);
    for (const Memory& memory : program_->memories) {
        require(0 <= bound_[memory.bytes] && bound_[memory.bytes] <= kLargest, "a buffer is too large, or negative");
    }
    evaluate_views();
    choose_what_to_keep();
    place_buffers(separate);
    calls_.reserve(program_->steps.size());
    for (const Step& step : program_->steps) calls_.push_back(within(step.label, [&] { return step.bind(bound_); }));
}

bool Binding::fills_its_buffer(Operand operand) const {
    const Tensor x = bound_[operand];
    const Index size = bytes(program_->views[operand.view].memory);
    return size == x.elements() * bytes_of(x.dtype) && (!size || x.is_dense());
}

void Binding::evaluate_views() {
    const Program& p = *program_;
    bound_.dimensions.reserve(p.dimensions.size());
    for (const Size size : p.dimensions) bound_.dimensions.push_back(bound_[size]);
    bound_.tensors.reserve(p.views.size());
    const auto evaluate_until = [&](std::size_t end) {
        while (bound_.tensors.size() < end) {
            const View& view = p.views[bound_.tensors.size()];
            const Index* dimensions = bound_.dimensions.data() + view.first;
            bound_.tensors.push_back(evaluate(view, bound_[view.offset], dimensions, bytes(view.memory)));
        }
    };
    evaluate_until(p.inputs.size() + p.outputs.size());
    for (const Step& step : p.steps) within(step.label, [&] { evaluate_until(step.end_view); });
}

// The kept buffers add to the peak of memory, so they get no more than the largest buffer that varies, or than a few
// megabytes. The smallest go first.
void Binding::choose_what_to_keep() {
    const Program& p = *program_;
    const auto result_of = [&](const Step& step) {  // if it does not vary
        for (std::size_t i = step.first_view; i < step.end_view; ++i) {
            if (p.views[i].use == Use::write) return p.memories[p.views[i].memory].varies ? -1 : p.views[i].memory;
        }
        return -1;
    };
    std::vector<bool> is_needed(p.memories.size());
    const auto need = [&](const Step& step) {
        for (std::size_t i = step.first_view; i < step.end_view; ++i) is_needed[p.views[i].memory] = true;
    };
    for (const Step& step : p.steps) result_of(step) < 0 ? need(step) : void();

    Index room = Index(8) << 20;
    std::vector<int> candidates;
    for (int memory = 0; memory < int(p.memories.size()); ++memory) {
        if (p.memories[memory].kind != Memory::arena || !is_needed[memory]) continue;
        p.memories[memory].varies ? void(room = std::max(room, bytes(memory))) : candidates.push_back(memory);
    }
    std::stable_sort(candidates.begin(), candidates.end(), [&](int a, int b) { return bytes(a) < bytes(b); });
    is_kept_.resize(p.memories.size()), is_skipped_.resize(p.steps.size());
    for (const int memory : candidates) is_kept_[memory] = room >= 0 && (room -= bytes(memory)) >= 0;

    for (std::size_t n = p.steps.size(); n--;) {
        const int result = result_of(p.steps[n]);
        is_skipped_[n] = result >= 0 && (is_kept_[result] || !is_needed[result]);
        if (!is_skipped_[n]) need(p.steps[n]);
    }
}

// The table's hint is taken only where the step sees both buffers alike, so that each element replaces its own.
bool Binding::can_reuse(int memory) const {
    const Program& p = *program_;
    const Memory& result = p.memories[memory];
    if (result.reuses < 0 || is_kept_[memory] || is_kept_[result.reuses]) return false;
    const Memory& dying = p.memories[result.reuses];
    if (dying.kind != Memory::arena || dying.last != result.first || dying.first == result.first) return false;
    const Step& step = p.steps[result.first];
    const Tensor* seen = nullptr;
    for (std::size_t i = step.first_view; i < step.end_view; ++i) {
        if (p.views[i].memory != memory && p.views[i].memory != result.reuses) continue;
        if (seen && !seen->has_layout_of(bound_.tensors[i])) return false;
        seen = &bound_.tensors[i];
    }
    return true;
}

// The regions are: all of memory, each external buffer, and then the arena or each separate buffer.
void Binding::place_buffers(bool separate) {
    const Program& p = *program_;
    std::vector<Block> blocks;
    std::vector<int> block_of(p.memories.size(), -1);
    std::vector<bool> reused(p.memories.size());
    for (const View& view : p.views) {  // in the order of the steps, so a reused buffer has its block already
        const Memory& memory = p.memories[view.memory];
        if (memory.kind != Memory::arena || block_of[view.memory] >= 0) continue;
        if (!separate && can_reuse(view.memory) && !reused[memory.reuses]) {
            reused[memory.reuses] = true;
            Block& block = blocks[block_of[view.memory] = block_of[memory.reuses]];
            block.bytes = std::max(block.bytes, bytes(view.memory)), block.last = memory.last;
        } else {
            block_of[view.memory] = blocks.size();
            blocks.push_back({bytes(view.memory), memory.first, memory.last});
            if (is_kept_[view.memory]) blocks.back().first = 0, blocks.back().last = p.steps.size() - 1;
            if (separate) separate_bytes_.push_back(bytes(view.memory));
        }
    }
    if (!separate) arena_bytes_ = place(blocks, p.steps.size());

    const int arena = 1 + p.externals.size();
    for (std::size_t i = 0; i < p.views.size(); ++i) {
        const Memory& memory = p.memories[p.views[i].memory];
        const int block = block_of[p.views[i].memory];
        Tensor& x = bound_.tensors[i];
        x.address = memory.kind == Memory::constant ? Address{0, reinterpret_cast<Index>(memory.data.get())}
                    : memory.kind != Memory::arena  ? Address{1 + memory.external, 0}
                    : separate                      ? Address{arena + block, 0}
                                                    : Address{arena, blocks[block].offset};
        x.address.bytes += x.offset * bytes_of(x.dtype);
    }
}

void Binding::run(const std::vector<std::uintptr_t>& externals, const RunOptions& options) const {
    if (externals.size() != program_->externals.size()) {
        throw Malformed("the program takes " + std::to_string(program_->externals.size()) + " addresses, not " +
                        std::to_string(externals.size()));
    }
    std::vector<std::uintptr_t> regions(1 + externals.size());
    std::copy(externals.begin(), externals.end(), regions.begin() + 1);
    std::vector<std::unique_ptr<Pages>> separate;
    for (const Index bytes : separate_bytes_) {
        void* const data = separate.emplace_back(std::make_unique<Pages>(bytes))->data();
        regions.push_back(std::uintptr_t(std::memset(data, 0xFF, bytes)));
    }
    const Arenas::Lease arena = arena_bytes_ ? program_->arenas.take(arena_bytes_) : Arenas::Lease();
    regions.push_back(std::uintptr_t(arena ? arena->data() : nullptr));
    const bool has_kept = arena && std::exchange(arena->holder, 0) == serial_;
    run_steps({program_->kernels, regions.data(), options.threads, options.host}, options, has_kept);
    if (arena) arena->holder = serial_;
}

void Binding::run_steps(const Frame& frame, const RunOptions& options, bool has_kept) const {
    using Clock = std::chrono::steady_clock;
    constexpr Clock::duration kPollEvery = std::chrono::milliseconds(20), kPollAtLeastEvery = 10 * kPollEvery;
    const std::vector<Step>& steps = program_->steps;
    std::size_t next = 0;
    Clock::time_point now = Clock::now(), poll_at = now + kPollEvery;
    const auto advance = [&] {
        if (has_kept && is_skipped_[next]) return void(++next);
        const Clock::time_point start = options.seconds ? Clock::now() : now;
        calls_[next](frame);
        now = Clock::now();
        if (options.seconds) options.seconds[next] = std::chrono::duration<double>(now - start).count();
        ++next;
    };
    const auto must_poll = [&] { return options.poll && now >= poll_at; };
    const std::function<void()> segment = [&] {
        while (next < steps.size() && !steps[next].on_host && !must_poll()) advance();
    };
    while (next < steps.size()) {
        if (must_poll()) {
            options.poll();
            // A poll that had to wait, as for the GIL, comes less often.
            const Clock::time_point before = std::exchange(now, Clock::now());
            poll_at = now + std::clamp(30 * (now - before), kPollEvery, kPollAtLeastEvery);
        }
        steps[next].on_host ? advance() : run_with_team(frame.threads, segment);
    }
}

}  // namespace normopt::runtime
