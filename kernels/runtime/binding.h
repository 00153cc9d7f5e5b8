// A program at one shape: every size is known, every buffer placed and every operand checked.
#pragma once

#include "program.h"

namespace normopt::runtime {

struct RunOptions {
    int threads = 1;
    Host host;
    // Called now and then between two steps, outside the team of threads. It stops the run by throwing.
    std::function<void()> poll;
    double* seconds = nullptr;  // for each step
};

// Several threads may run one at once.
class Binding {
public:
    // Throws `Refused`. With `separate`, each buffer gets an allocation of its own, filled with 0xFF, for tests.
    Binding(std::shared_ptr<const Program> program, const std::vector<Index>& axes, bool separate);
    Binding(const Binding&) = delete;

    // Takes the address of each external buffer.
    void run(const std::vector<std::uintptr_t>& externals, const RunOptions& options) const;

    const Program& program() const { return *program_; }
    const Bound& bound() const { return bound_; }
    Index bytes(int memory) const { return bound_[program_->memories[memory].bytes]; }
    Index arena_bytes() const { return arena_bytes_; }
    // Whether the view is dense, and is all of its buffer.
    bool fills_its_buffer(Operand operand) const;

private:
    void evaluate_views();
    void choose_what_to_keep();
    void place_buffers(bool separate);
    bool can_reuse(int memory) const;
    void run_steps(const Frame& frame, const RunOptions& options, bool has_kept) const;

    const std::shared_ptr<const Program> program_;
    const std::uint64_t serial_;
    Bound bound_;
    // What depends on sizes and constants alone stays in the arena, so that the next call at this shape can skip steps.
    std::vector<bool> is_kept_, is_skipped_;  // by memory, and by step
    Index arena_bytes_ = 0;
    std::vector<Index> separate_bytes_;
    std::vector<Call> calls_;
};

}  // namespace normopt::runtime
