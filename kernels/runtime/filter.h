// The weight of a convolution or a linear layer, packed for this build and this processor.
#pragma once

#include <memory>

#include "cpu/narrow_kernels.h"
#include "view.h"

namespace normopt::runtime {

// The most that a window may reach, move or be padded by along one axis.
constexpr Index kLongestReach = 1 << 16;

constexpr const char* kDots[] = {"floats", "byte_pairs", "vnni", "amx_int8", "bf16", "amx_bf16"};

// The fastest instruction for a weight of this dtype, but for those that NORMOPT_WITHOUT lists.
Dot choose_dot(Scalar dtype);

class Filter {
public:
    // From an entry of a table's "filters". It has no weight yet.
    explicit Filter(const Value& description);

    Index weight_bytes() const;
    // Does not keep the weight.
    void pack(const void* weight, Index bytes, int threads);

    // Or, after `allocate`, a slice of the weight at a time, where `slice_bytes` is less than the whole.
    Index slice_bytes() const;
    void allocate();
    void pack_slice(Index slice, const float* weight);

    // What the input is multiplied as.
    Element element() const;

    Scalar dtype;
    ConvShape shape{};             // without the sizes of an image
    std::shared_ptr<void> packed;  // floats, or for another dtype a NarrowPack

private:
    Dot dot_;
};

}  // namespace normopt::runtime
