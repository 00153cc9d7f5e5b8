// Memory for results and scratch space. Large blocks are kept for reuse: the system hands out fresh pages so slowly
// that filling a new tensor can take longer than the convolution that computes it. They go back to the system
// when they have been unused for some seconds, and at `release_memory`.
#pragma once

#include "kernels.h"

namespace normopt {

// Uninitialised floats that start on a cache line.
class Buffer {
public:
    explicit Buffer(Index count);
    Buffer(const Buffer&) = delete;
    ~Buffer();

    float* data() const { return data_; }

private:
    Index bytes_;
    float* data_;
};

// Gives the system the memory that is kept for later results.
void release_memory();

}  // namespace normopt
