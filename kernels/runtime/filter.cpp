#include "filter.h"

#include <algorithm>

#include "cpu/pages.h"
#include "cpu/processor.h"
#include "cpu/product.h"

namespace normopt::runtime {

Element element_of(Scalar dtype) {
    return dtype == Scalar::uint8      ? Element::uint8
           : dtype == Scalar::bfloat16 ? Element::bfloat16
           : dtype == Scalar::float16  ? Element::float16
                                       : Element::float32;
}

const Microkernel& choose_microkernel(const Kernels& kernels, Scalar dtype) {
    return normopt::choose_microkernel(kernels.name, dtype == Scalar::int8 ? Element::uint8 : element_of(dtype));
}

Filter::Filter(const Kernels& kernels, const Value& description)
    : kernels(kernels), dtype(Scalar(description["dtype"].choice(kScalars))) {
    if (dtype != Scalar::float32 && dtype != Scalar::int8 && dtype != Scalar::bfloat16 && dtype != Scalar::float16) {
        throw Malformed(std::string("a filter cannot be ") + kScalars[int(dtype)]);
    }
    constexpr Index kWidest = 1 << 28, kMostPhases = 1 << 12;
    axes = description["shape"].list().size() == 5 ? 3 : 2;
    transposed = !description["transposed"].is_null() && description["transposed"].flag();
    const auto &sizes = description["shape"].list(axes + 2), &stride = description["stride"].list(axes),
               &dilation = description["dilation"].list(axes);
    ConvShape& s = shape;
    s.out_channels = sizes[0].integer(1, kWidest);
    s.groups = description["groups"].integer(1, s.out_channels);
    s.channels = sizes.back().integer(1, kWidest / s.groups) * s.groups;
    const auto read_axis = [&](int axis, Index& taps, Index& step, Index& gap) {
        const auto extent = [](const Value& value) { return value.integer(1, kLongestReach); };
        taps = extent(sizes[1 + axis]), step = extent(stride[axis]), gap = extent(dilation[axis]);
        if ((taps - 1) * gap > kLongestReach) throw Malformed("a filter's window is too large");
    };
    if (axes == 3) read_axis(0, s.kernel_frames, s.stride_frames, s.dilation_frames);
    read_axis(axes - 2, s.kernel_height, s.stride_height, s.dilation_height);
    read_axis(axes - 1, s.kernel_width, s.stride_width, s.dilation_width);
    if (s.out_channels % s.groups) throw Malformed("a filter's groups do not divide its output channels");
    // A narrow pack counts a window's bytes in 32 bits, and may pad each tap to a cache line.
    if (s.taps() > 2 * kWidest / (s.channels + 64)) throw Malformed("a filter's window is too large");
    if (transposed && Phase::count(s) > kMostPhases) throw Malformed("a transposed filter's strides are too long");
    for (Index i = 0; i < (transposed ? Phase::count(s) : 1); ++i)
        packs.push_back({transposed ? Phase(s, i).kernel(s) : s});
    if (dtype != Scalar::float32) microkernel_ = choose_microkernel(kernels, dtype).name;
}

Index Filter::weight_bytes() const { return Panel::depth(shape) * shape.out_channels * bytes_of(dtype); }

void Filter::pack(const void* weight, Index bytes, int threads) {
    if (bytes != weight_bytes()) {
        throw Malformed("a filter of " + std::to_string(weight_bytes()) + " bytes has a weight of " +
                        std::to_string(bytes));
    }
    if (std::uintptr_t(weight) % bytes_of(dtype)) throw Malformed("a filter's weight is not aligned to its dtype");
    if (dtype == Scalar::float32) allocate();
    for (Pack& pack : packs) {
        const Index tap_bytes = shape.channels / shape.groups * bytes_of(dtype);
        const auto phase = transposed ? Phase(shape, &pack - packs.data()).weight(shape, weight, tap_bytes)
                                      : std::vector<std::uint8_t>();
        const void* const own = transposed ? phase.data() : weight;
        if (dtype == Scalar::float32) {
            kernels.pack_conv_weight(pack.shape, static_cast<const float*>(own),
                                     static_cast<float*>(pack.weights.get()), threads);
        } else {
            const Index address = kernels.pack_narrow_weight(pack.shape, element(), microkernel_, own, threads);
            pack.weights =
                std::shared_ptr<NarrowPack>(reinterpret_cast<NarrowPack*>(address), kernels.free_narrow_pack);
        }
    }
}

// Whole panels, and enough of them to be worth a call to the system.
Index Filter::slice_channels() const {
    constexpr Index kLeastFloats = 32 << 10;
    return round_up(ceil_div(kLeastFloats, Panel::depth(shape)), kernels.panel_columns);
}

// Without groups, a pack is those of its panels one after another.
Index Filter::slice_bytes() const {
    const bool in_panels = dtype == Scalar::float32 && shape.groups == 1 && !transposed;
    return in_panels ? weight_bytes() / shape.out_channels * slice_channels() : weight_bytes();
}

void Filter::allocate() {
    for (Pack& pack : packs) pack.weights = allocate_weights(kernels.packed_conv_size(pack.shape) * sizeof(float));
}

void Filter::pack_slice(Index slice, const float* weight) {
    const Index first = slice * slice_channels();
    ConvShape part = shape;
    part.out_channels = std::min(slice_channels(), shape.out_channels - first);
    kernels.pack_conv_weight(part, weight, static_cast<float*>(packs[0].weights.get()) + first * Panel::depth(shape),
                             1);
}

}  // namespace normopt::runtime
