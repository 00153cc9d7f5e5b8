#include "filter.h"

#include <algorithm>
#include <cctype>
#include <cstdlib>

#include "cpu/pages.h"
#include "cpu/product.h"

namespace normopt::runtime {
namespace {

// Whole panels, and enough of them to be worth a call to the system.
Index slice_channels(const ConvShape& shape) {
    constexpr Index kLeastFloats = 32 << 10;
    return round_up(ceil_div(kLeastFloats, Panel::depth(shape)), kPanelColumns);
}

}  // namespace

Dot choose_dot(Scalar dtype) {
    const char* const setting = std::getenv("NORMOPT_WITHOUT");
    unsigned barred = 0;
    std::string name;
    for (const unsigned char letter : std::string(setting ? setting : "") + ",") {
        if (letter != ',' && !std::isspace(letter)) {
            name += letter == '-' ? '_' : std::tolower(letter);
        } else if (!name.empty()) {
            barred |= 1u << within("NORMOPT_WITHOUT", [&] { return Value(std::exchange(name, "")).choice(kDots); });
        }
    }
    constexpr std::pair<Scalar, Dot> kFastestFirst[] = {{Scalar::int8, Dot::amx_int8},
                                                        {Scalar::int8, Dot::vnni},
                                                        {Scalar::int8, Dot::byte_pairs},
                                                        {Scalar::bfloat16, Dot::amx_bf16},
                                                        {Scalar::bfloat16, Dot::bf16}};
    for (const auto& [takes, dot] : kFastestFirst) {
        if (takes == dtype && !(barred >> int(dot) & 1) && has_dot(dot)) return dot;
    }
    return Dot::floats;
}

Filter::Filter(const Value& description) : dtype(Scalar(description["dtype"].choice(kScalars))) {
    if (dtype != Scalar::float32 && dtype != Scalar::int8 && dtype != Scalar::bfloat16 && dtype != Scalar::float16) {
        throw Malformed(std::string("a filter cannot be ") + kScalars[int(dtype)]);
    }
    constexpr Index kWidest = 1 << 28;
    const auto &sizes = description["shape"].list(4), &stride = description["stride"].list(2),
               &dilation = description["dilation"].list(2);
    const auto extent = [](const Value& value) { return value.integer(1, kLongestReach); };
    ConvShape& s = shape;
    s.out_channels = sizes[0].integer(1, kWidest);
    s.groups = description["groups"].integer(1, s.out_channels);
    s.channels = sizes[3].integer(1, kWidest / s.groups) * s.groups;
    s.kernel_height = extent(sizes[1]), s.kernel_width = extent(sizes[2]);
    s.stride_height = extent(stride[0]), s.stride_width = extent(stride[1]);
    s.dilation_height = extent(dilation[0]), s.dilation_width = extent(dilation[1]);
    if (s.out_channels % s.groups) throw Malformed("a filter's groups do not divide its output channels");
    // A narrow pack counts a window's bytes in 32 bits, and may pad each tap to a cache line.
    if (s.kernel_height * s.kernel_width * (s.channels + 64) > 2 * kWidest ||
        std::max((s.kernel_height - 1) * s.dilation_height, (s.kernel_width - 1) * s.dilation_width) > kLongestReach) {
        throw Malformed("a filter's window is too large");
    }
    dot_ = dtype == Scalar::float32 ? Dot::floats : choose_dot(dtype);
}

Index Filter::weight_bytes() const {
    const ConvShape& s = shape;
    return s.kernel_height * s.kernel_width * (s.channels / s.groups) * s.out_channels * bytes_of(dtype);
}

Element Filter::element() const {
    return dtype == Scalar::int8       ? Element::uint8
           : dtype == Scalar::bfloat16 ? Element::bfloat16
           : dtype == Scalar::float16  ? Element::float16
                                       : Element::float32;
}

void Filter::pack(const void* weight, Index bytes, int threads) {
    if (bytes != weight_bytes()) {
        throw Malformed("a filter of " + std::to_string(weight_bytes()) + " bytes has a weight of " +
                        std::to_string(bytes));
    }
    if (std::uintptr_t(weight) % bytes_of(dtype)) throw Malformed("a filter's weight is not aligned to its dtype");
    if (dtype == Scalar::float32) {
        allocate();
        pack_conv_weight(shape, static_cast<const float*>(weight), static_cast<float*>(packed.get()), threads);
    } else {
        const Index address = pack_narrow_weight(shape, element(), dot_, weight, threads);
        packed = std::shared_ptr<NarrowPack>(reinterpret_cast<NarrowPack*>(address), free_narrow_pack);
    }
}

// Without groups, a pack is those of its panels one after another.
Index Filter::slice_bytes() const {
    const bool in_panels = dtype == Scalar::float32 && shape.groups == 1;
    return in_panels ? weight_bytes() / shape.out_channels * slice_channels(shape) : weight_bytes();
}

void Filter::allocate() { packed = allocate_weights(packed_conv_size(shape) * sizeof(float)); }

void Filter::pack_slice(Index slice, const float* weight) {
    const Index first = slice * slice_channels(shape);
    ConvShape part = shape;
    part.out_channels = std::min(slice_channels(shape), shape.out_channels - first);
    pack_conv_weight(part, weight, static_cast<float*>(packed.get()) + first * Panel::depth(shape), 1);
}

}  // namespace normopt::runtime
