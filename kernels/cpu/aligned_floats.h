#pragma once

#include <cstdint>
#include <vector>

#include "kernels.h"

namespace normopt {

// Zeroed floats that start on a cache line, so that no vector straddles two.
class AlignedFloats {
public:
    explicit AlignedFloats(Index count) : storage_(count + kLine / sizeof(float) - 1) {}
    AlignedFloats(const AlignedFloats&) = delete;

    float* data() const { return data_; }

private:
    // By hand, because glibc's aligned allocation is several times slower than its ordinary one.
    static constexpr std::uintptr_t kLine = 64;
    std::vector<float> storage_;
    float* data_ = storage_.data() + -std::uintptr_t(storage_.data()) % kLine / sizeof(float);
};

}  // namespace normopt
