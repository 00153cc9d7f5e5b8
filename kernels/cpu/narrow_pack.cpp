// Packs a narrow weight as panels of steps.
#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>

#include "conv.h"
#include "narrow.h"
#include "pages.h"
#include "parallel.h"

namespace normopt {
namespace {

// 32 bits hold the sum of this many products of bytes.
constexpr Index kDeepest = 1 << 16;
// 16 bits hold 255 times this.
constexpr int kPairLimit = 128;
// How far ahead a step's twin is looked for.
constexpr Index kTwinSearch = 128;
constexpr Index kVector = sizeof(Ints);

// A panel before it is put in its place.
struct Steps {
    Index size, twinned = 0;  // the bytes of a step
    std::vector<std::int32_t> places;
    std::vector<std::int8_t> weights;

    Index count() const { return places.size(); }
    const std::int8_t* operator[](Index step) const { return &weights[step * size]; }
    void add(std::int32_t place, const std::int8_t* from) {
        places.push_back(place);
        weights.insert(weights.end(), from, from + size);
    }
};

// A window holds every channel of every tap, of which each column reads its own group's.
Steps steps_of(const ConvShape& s, Element element, Index step, const Byte* weight, Index first, Index columns) {
    const WindowOrder order(s, element);
    const Index taps = s.taps(), run = order.pixel / s.groups, each = s.out_channels / s.groups;
    const auto start_of = [&](Index tap, Index group) {
        return tap / s.kernel_width * order.line + tap % s.kernel_width * order.tap + group * run;
    };
    Steps steps{ceil_div(columns, kLanes) * kLanes * step};
    std::vector<Index> offsets(s.kernel_frames * s.kernel_height * order.line /
                               4);  // of each four bytes of the first column
    for (Index tap = 0; tap < taps; ++tap) {
        const Index end = start_of(tap, (first + columns - 1) / each + 1);
        for (Index place = start_of(tap, first / each) / step * step; place < end; place += step) {
            if (steps.count() && steps.places.back() == place) continue;
            for (Index i = 0; i < step / 4; ++i) offsets[place / 4 + i] = steps.count() * steps.size + i * kVector;
            steps.places.push_back(place);
        }
    }
    steps.weights.resize(steps.count() * steps.size);
    for (Index column = 0; column < columns; ++column) {
        std::int8_t* const to = &steps.weights[column / kLanes * kLanes * step + column % kLanes * 4];
        for (Index tap = 0; tap < taps; ++tap) {
            const Byte* from = weight + ((first + column) * taps + tap) * run;
            for (std::size_t at = start_of(tap, (first + column) / each), end = at + run; at < end;) {
                const bool whole = at % 4 == 0 && at + 4 <= end;
                whole ? std::memcpy(to + offsets[at / 4], from, 4)
                      : std::memcpy(to + offsets[at / 4] + at % 4, from, 1);
                at += whole ? 4 : 1, from += whole ? 4 : 1;
            }
        }
    }
    return steps;
}

constexpr Index kMostBytes = kMicrokernels[row_of(kInstructionSet, "byte_pairs")].vectors * kVector;

// Moves what could saturate a pair's sum into a further step at the same place.
Steps without_saturation(const Steps& steps) {
    Steps safe{steps.size};
    safe.weights.reserve(2 * steps.weights.size());
    for (Index i = 0; i < steps.count(); ++i) {
        std::int8_t kept[kMostBytes], rest[kMostBytes];
        int any = 0;
        for (Index k = 0; k < steps.size; k += 2) {
            const int sum = steps[i][k] + steps[i][k + 1], excess = sum - std::clamp(sum, -kPairLimit, kPairLimit);
            kept[k] = steps[i][k], kept[k + 1] = steps[i][k + 1] - excess;
            rest[k] = 0, rest[k + 1] = excess;
            any |= excess;
        }
        safe.add(steps.places[i], kept);
        if (any) safe.add(steps.places[i], rest);
    }
    return safe;
}

// Two steps whose pairs cannot overflow even together share the multiplication that widens them to 32 bits.
Steps twinned(const Steps& steps) {
    const Index count = steps.count();
    std::vector<std::array<Byte, kMostBytes>> reach(count);  // of each pair: upwards, and downwards
    for (Index i = 0; i < count; ++i) {
        for (Index k = 0; k < steps.size; k += 2) {
            const int a = steps[i][k], b = steps[i][k + 1];
            reach[i][k] = std::max(a, 0) + std::max(b, 0);
            reach[i][k + 1] = -std::min(a, 0) - std::min(b, 0);
        }
    }
    const auto fit = [&](Index i, Index j) {
        Byte over = 0;
        for (Index k = 0; k < kMostBytes; ++k) over |= reach[i][k] > Byte(kPairLimit - reach[j][k]);
        return !over;
    };
    Steps result{steps.size};
    result.weights.reserve(steps.weights.size());
    std::vector<char> taken(count);
    for (Index i = 0; i < count; ++i) {
        for (Index j = i + 1; !taken[i] && j < std::min(count, i + kTwinSearch); ++j) {
            if (taken[j] || !fit(i, j)) continue;
            taken[i] = taken[j] = true;
            result.add(steps.places[i], steps[i]);
            result.add(steps.places[j], steps[j]);
        }
    }
    result.twinned = result.count();
    for (Index i = 0; i < count; ++i) {
        if (!taken[i]) result.add(steps.places[i], steps[i]);
    }
    return result;
}

void pack_panels(NarrowPack& pack, const ConvShape& s, Element element, const Byte* weight, int threads) {
    // A panel that spans groups multiplies by zeros.
    const Index each = s.out_channels / s.groups;
    pack.width = pack.kernel.vectors * kLanes;
    while (s.groups > 1 && pack.width > kLanes && each % pack.width && !pack.kernel.uses_amx()) pack.width /= 2;
    const Index count = ceil_div(s.out_channels, pack.width);
    const Index depth = s.taps() * s.channels / s.groups;
    const auto columns_of = [&](Index panel) { return std::min(pack.width, s.out_channels - panel * pack.width); };
    std::vector<Steps> all(count);
    pack.column_sums.resize(count * pack.width);
    parallel_for(count, s.out_channels * depth, threads, [&](Index begin, Index end) {
        for (Index i = begin; i < end; ++i) {
            const Index first = i * pack.width;
            all[i] = steps_of(s, element, pack.kernel.step_bytes, weight, first, columns_of(i));
            if (pack.kernel.name == "byte_pairs") all[i] = twinned(without_saturation(all[i]));
            for (Index column = first; element == Element::uint8 && column < first + columns_of(i); ++column) {
                const auto* from = reinterpret_cast<const std::int8_t*>(weight) + column * depth;
                pack.column_sums[column] = std::accumulate(from, from + depth, 0);
            }
        }
    });

    for (const Steps& steps : all) pack.bytes += steps.weights.size();
    pack.weights = allocate_weights(pack.bytes);
    Byte* to = pack.weights.get();
    for (Index i = 0; i < count; ++i) {
        const Steps& steps = all[i];
        if (!i || steps.places != all[i - 1].places) {
            pack.places.insert(pack.places.end(), steps.places.begin(), steps.places.end());
        }
        const Index first_place = pack.places.size() - steps.count();
        pack.panels.push_back({to, first_place, steps.count(), steps.twinned, int(ceil_div(columns_of(i), kLanes))});
        std::memcpy(to, steps.weights.data(), steps.weights.size());
        to += steps.weights.size();
    }
}

void pack_floats(NarrowPack& pack, const ConvShape& s, Element element, const void* weight, int threads) {
    std::vector<float> wide(s.out_channels * s.taps() * s.channels / s.groups);
    if (element == Element::uint8) {
        std::copy_n(static_cast<const std::int8_t*>(weight), wide.size(), wide.begin());
    } else if (element == Element::bfloat16) {
        convert(static_cast<const BFloat16*>(weight), wide.data(), wide.size());
    } else {
        convert(static_cast<const Half*>(weight), wide.data(), wide.size());
    }
    pack.bytes = packed_conv_size(s) * sizeof(float);
    pack.weights = allocate_weights(pack.bytes);
    pack_conv_weight(s, wide.data(), reinterpret_cast<float*>(pack.weights.get()), threads);
}

}  // namespace

Index pack_narrow_weight(ConvShape s, Element element, std::string_view microkernel, const void* weight, int threads) {
    const bool overflows = element == Element::uint8 && s.taps() * s.channels / s.groups > kDeepest;
    auto pack = std::make_unique<NarrowPack>();
    pack->kernel =
        kMicrokernels[row_of(kInstructionSet, s.is_depthwise() || overflows || !s.taps() ? "floats" : microkernel)];
    if (pack->kernel.element == Element::float32) {
        pack_floats(*pack, s, element, weight, threads);
    } else {
        pack_panels(*pack, s, element, static_cast<const Byte*>(weight), threads);
    }
    return reinterpret_cast<Index>(pack.release());
}

void free_narrow_pack(NarrowPack* pack) { delete pack; }

}  // namespace normopt
