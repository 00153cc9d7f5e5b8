// The weight of a convolution or a linear layer, packed for this build and this processor.
#pragma once

#include <memory>

#include "cpu/phases.h"
#include "cpu/table.h"
#include "view.h"

namespace normopt::runtime {

// The most that a window may reach, move or be padded by along one axis.
constexpr Index kLongestReach = 1 << 16;

// What multiplies a weight of this dtype.
const Microkernel& choose_microkernel(const Kernels& kernels, Scalar dtype);

Element element_of(Scalar dtype);

class Filter {
public:
    // The whole weight, or one phase of a transposed convolution's.
    struct Pack {
        // For float32. It lacks the sizes of an image, and all that is not the weight's.
        Conv convolution(int threads) const {
            return {shape, nullptr, static_cast<const float*>(weights.get()), {}, threads};
        }

        ConvShape shape;
        std::shared_ptr<void> weights;  // floats, or for another dtype a NarrowPack
    };

    // From an entry of a table's "filters". It has no weight yet.
    Filter(const Kernels& kernels, const Value& description);

    Index weight_bytes() const;
    // Does not keep the weight.
    void pack(const void* weight, Index bytes, int threads);

    // Or a slice of the weight at a time, after `allocate`, where `slice_bytes` is less than the whole.
    Index slice_bytes() const;
    void allocate();
    void pack_slice(Index slice, const float* weight);

    // What the input is multiplied as.
    Element element() const { return dtype == Scalar::int8 ? Element::uint8 : element_of(dtype); }

    const Kernels& kernels;
    Scalar dtype;
    ConvShape shape{};  // without the sizes of an image
    int axes;           // of an image: 2, or with frames 3
    bool transposed;
    std::vector<Pack> packs;

private:
    Index slice_channels() const;

    std::string_view microkernel_;
};

}  // namespace normopt::runtime
